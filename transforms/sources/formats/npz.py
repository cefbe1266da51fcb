"""The `npz` format: a column for each array. The arrays are streamed side by side, a batch at a time."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.rows.cells.times import numpy_time_errors
from recordmill.transforms.sources.formats.table_types import FileTypes
from recordmill.transforms.sources.formats.tables import MAX_BATCH_ROWS, from_numpy, open_seekable
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.widening import WideningResult
from recordmill.transforms.storage import read_budget

_SIGNATURE = b"PK"


class _Member:
    """One array of the archive, open for reading. `problem` says why it cannot be a column, if it cannot."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self.fortran_order, self.dtype = read_header(stream)
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.unread: NDArray[Any] | None = None
        self.problem = ""
        self.empty_column = pa.nulls(0)
        if self.dtype.hasobject:
            self.problem = "holds pickled objects, which are never loaded from npz; save it as a pickle"
        elif not self.shape:
            self.problem = "is a single value, with no rows"
        else:
            try:
                self.empty_column = from_numpy(np.zeros((0, *self.shape[1:]), self.dtype))
            except TypeError:
                self.problem = f"holds values of type {self.dtype}, which cannot be read"

    def read(self, count: int) -> NDArray[Any]:
        """Return the next `count` rows. An array in Fortran order must be loaded whole for that."""
        if not self.fortran_order:
            return self._read_array(count)
        if self.unread is None:
            read_budget.spend(read_budget.CODEC_COSTS["gzip"] * self.shape[0] * self.row_bytes)
            self.unread = self._read_array(self.shape[0])
        rows, self.unread = self.unread[:count], self.unread[count:]
        return rows

    def _read_array(self, count: int) -> NDArray[Any]:
        items = np.frombuffer(self.stream.read(count * self.row_bytes), self.dtype)
        return items.reshape((count, *self.shape[1:]), order="F" if self.fortran_order else "C")


class NpzReader(Reader):
    """The reader of `npz`. One worker reads each file."""

    is_compact = True

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        if not file.size:
            return None
        with _open(file.path) as members:
            return Rows({name: member.empty_column for name, member in members.items()}, np.zeros(0, np.int64))

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[WideningResult]:
        if file.size:
            with _open(file.path) as members:
                length, members = NpzReader(read_plan)._select_arrays(file, members)
            yield _file_types(file, members, read_plan).widened(length)

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        if not byte_range.file.size:
            return
        with _open(byte_range.file.path) as members:
            length, members = self._select_arrays(byte_range.file, members)
            types = _file_types(byte_range.file, members, self.read_plan)
            types.check()
            size, limit = sum(member.row_bytes for member in members.values()), self.read_plan.limits.max_record_size
            if size > limit:
                raise InputError(
                    f"{byte_range.file.path}: a row is larger than the limit of {format_size(limit)}; "
                    "raise limits.max_record_size if that is meant"
                )
            # Narrow numbers grow to eight bytes on their way to a feature.
            size = max(size, sum(8 * math.prod(member.shape[1:]) for member in members.values()), 1)
            step = min(max(self.block_bytes // size, 1), MAX_BATCH_ROWS)
            for done in range(0, length, step):
                count = min(step, length - done)
                arrays = {name: member.read(count) for name, member in members.items()}
                used = [name for name in arrays if name in self.read_plan.required or self.read_plan.has_user_function]
                row_errors = [
                    row_error.with_subject(name) for name in used for row_error in numpy_time_errors(arrays[name])
                ]
                columns = {name: from_numpy(array) for name, array in arrays.items()}
                rows = types.rows(columns, done, count, self.absent_columns(members, 0))
                yield replace(rows, row_errors=[*row_errors, *rows.row_errors])

    def _select_arrays(self, file: InputFile, members: dict[str, _Member]) -> tuple[int, dict[str, _Member]]:
        """Return the number of rows, and the arrays to read. An unused array may have any length or type."""
        self.check_columns(file, members)
        path = file.path
        named = self.read_plan.required or self.read_plan.names
        usable = {name: member for name, member in members.items() if not member.problem}
        used = {name: member for name, member in members.items() if name in named} or usable
        for name, member in used.items():
            if member.problem:
                raise InputError(f"{path}: the array {name!r} {member.problem}")
        lengths = {member.shape[0] for member in used.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"{name} has {member.shape[0]}" for name, member in used.items())
            raise InputError(f"{path}: the arrays differ in their number of rows: {counts}")
        length = max(lengths, default=0)
        return length, {name: m for name, m in usable.items() if m.shape[0] == length and self.wants(name)}


def _file_types(file: InputFile, members: dict[str, _Member], read_plan: ReadPlan) -> FileTypes:
    types = {name: member.empty_column.type for name, member in members.items()}
    return FileTypes(file, types, read_plan, lambda name: not members[name].shape[0])


def _check_not_sparse(path: str, members: dict[str, _Member]) -> None:
    """Refuse the output of `scipy.sparse.save_npz`, whose arrays are not columns even if their lengths agree."""
    has_indices = {"indices", "indptr"} <= members.keys() or members.keys() & {"row", "coords", "offsets"}
    if has_indices and {"format", "shape", "data"} <= members.keys() and not members["format"].shape:
        raise InputError(
            f"{path} is a SciPy sparse matrix, which cannot be read; save its rows as an array, with "
            "numpy.savez(path, x=matrix.toarray()), or as lists of indices and values in Parquet"
        )


@contextmanager
def _open(path: str) -> Iterator[dict[str, _Member]]:
    """Open an archive's arrays by name. Errors from a damaged archive, also in the block, become `InputError`."""
    with open_seekable(path, _SIGNATURE) as file, ExitStack() as stack:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise InputError(f"{path} is a single .npy array; read it with `format: files` and a `load` step")
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            if archive.namelist() and not names:
                raise InputError(f"{path} is a zip archive without NumPy arrays")
            read_budget.spend(read_budget.ENTRY_COST * len(names))
            members = {name.removesuffix(".npy"): _Member(stack.enter_context(archive.open(name))) for name in names}
            _check_not_sparse(path, members)
            yield members
        except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, ValueError, EOFError, RuntimeError) as error:
            raise InputError(f"{path} is not an npz archive, or is truncated or damaged ({error})") from None
