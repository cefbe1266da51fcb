"""The `parquet` format. Workers share a large file by row groups."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import BINARY, canonical, canonical_type, leaf_type
from recordmill.transforms.rows.cells.convert import cast_exactly
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.file_checks import absent_column_message, absent_field_message, has_field
from recordmill.transforms.sources.formats.parquet_sizes import BatchSizes
from recordmill.transforms.sources.formats.table_types import FileTypes
from recordmill.transforms.sources.formats.tables import is_compressed, open_seekable
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.widening import WideningResult

_SIGNATURE = b"PAR1"
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_SAMPLE_ROWS = 8192

Reopen = Callable[..., pq.ParquetFile]


class ParquetReader(Reader):
    """The reader of `parquet`."""

    is_compact = True

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        if not file.size:
            return None
        with self._open(file.path) as (parquet, reopen):
            types = _column_types(parquet) | _nanosecond_types(parquet, reopen, self.read_plan.names)
            return Rows({name: pa.nulls(0, dtype) for name, dtype in types.items()}, np.zeros(0, np.int64))

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[WideningResult]:
        if file.size:
            with self._open(file.path) as (parquet, _):
                found = _file_types(file, parquet, read_plan).widened(parquet.metadata.num_rows)
            yield found

    def uuids(self, files: Sequence[InputFile]) -> frozenset[FieldPath]:
        file = next((file for file in files if file.size), None)
        if file is None:
            return frozenset()
        with self._open(file.path) as (parquet, _):
            return frozenset(path for field in parquet.schema_arrow for path in _uuid_paths((field.name,), field.type))

    def is_splittable(self, file: InputFile) -> bool:
        return not is_compressed(file.path, _SIGNATURE)

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        file = byte_range.file
        if not file.size:
            return
        with self._open(file.path) as (parquet, reopen):
            types = _file_types(file, parquet, self.read_plan)
            names = self._columns_to_read(file.path, parquet.schema_arrow.names, types)
            absent = self._absent_names(file, types)
            types.check()
            if parquet.metadata.num_rows:
                for name in absent:
                    if name in self.read_plan.expected:
                        raise InputError(f"{file.path}: {absent_column_message(name, file, self.read_plan)}")
                self._check_fields(file, parquet.schema_arrow, types)
            sizes = BatchSizes(parquet, reopen, names, self.block_bytes)
            nano_names = self._nanosecond_columns(parquet, reopen, names, types)
            for index, before, count in _row_groups(parquet, byte_range):
                step, done = sizes.rows_for(index), before
                nanos = None
                if nano_names:
                    nanos = reopen(coerce_int96_timestamp_unit="ns").iter_batches(step, [index], nano_names, False)
                for batch in parquet.iter_batches(step, [index], names, False):
                    columns = {name: self._canonical_column(types.names[name], batch[name]) for name in names}
                    for column in columns.values():
                        column.validate(full=True)  # Parquet's reader does not check that strings are UTF-8.
                    row_errors = _take_nanoseconds(columns, next(nanos), types) if nanos else []
                    rows = types.rows(columns, done, len(batch), absent)
                    yield replace(rows, row_errors=[*row_errors, *rows.row_errors])
                    sizes.last, done = batch, done + len(batch)
                if done != before + count:
                    raise InputError(f"{file.path} is damaged: a group of {count} rows holds {done - before}")

    def _canonical_column(self, name: str, stored: pa.Array) -> pa.Array:
        """Return a column in its canonical type. UUIDs stay bytes if the plan has bytes there, or lacks the column."""
        read_plan = self.read_plan
        if read_plan.fields is not None and leaf_type(read_plan.seen.get(name, BINARY)) == BINARY:
            return canonical(stored.cast(canonical_type(stored.type, uuid=BINARY)))
        if stored.type == pa.binary(16) and (name,) in read_plan.uuids:
            stored = pa.ExtensionArray.from_storage(pa.uuid(), stored)
        return canonical(stored)

    def _columns_to_read(self, path: str, names: list[str], types: FileTypes) -> list[str]:
        """Return the columns to read, as the file spells them."""
        wanted = Counter(name for name in names if name in types.names and self.wants(types.names[name]))
        for name, count in wanted.items():
            if count > 1:
                raise InputError(f"{path}: {count} columns are named {name!r}")
        return list(wanted)

    def _absent_names(self, file: InputFile, types: FileTypes) -> list[str]:
        """Return the used columns that the file lacks. Refuse a file that has none of the required ones."""
        if self.read_plan.required.isdisjoint(types.types):
            self.check_columns(file, types.types)
        lacking = [name for name in self.read_plan.seen if name not in types.types and name != FILE_COLUMN]
        virtual = self.read_plan.virtual_columns
        return [name for name in lacking if self.wants(name) and self._is_used(name) and name not in virtual]

    def _check_fields(self, file: InputFile, schema: pa.Schema, types: FileTypes) -> None:
        """Raise `InputError` if a struct column lacks an expected field."""
        for path in sorted(self.read_plan.expected_fields):
            dtypes = [column.type for column in schema if types.names.get(column.name) == path[0]]
            if any(pa.types.is_struct(dtype) and not has_field(dtype, path[1:]) for dtype in dtypes):
                raise InputError(f"{file.path}: {absent_field_message(path)}")

    def _is_used(self, name: str) -> bool:
        return name in self.read_plan.required or self.read_plan.has_user_function or not self.read_plan.seen

    def _nanosecond_columns(
        self, parquet: pq.ParquetFile, reopen: Reopen, names: list[str], types: FileTypes
    ) -> list[str]:
        """Return the INT96 columns to read in nanoseconds.

        They are those that the plan has in nanoseconds, and those that become text and need the digits in this file.
        """
        read_plan = self.read_plan
        stored = [name for name in _int96_columns(parquet) if name in names and self._is_used(types.names[name])]
        texts = [name for name in stored if read_plan.types.get(types.names[name]) == "string"]
        planned = [name for name in stored if "timestamp[ns]" in str(read_plan.seen.get(types.names[name]))]
        return [*planned, *_nanosecond_types(parquet, reopen, texts)]

    @contextmanager
    def _open(self, path: str) -> Iterator[tuple[pq.ParquetFile, Reopen]]:
        """Yield the file, and a function that opens it again with other options."""
        with open_seekable(path, _SIGNATURE) as file:
            opener = partial(
                pq.ParquetFile,
                file,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",
            )
            try:
                parquet = opener()
                yield parquet, partial(opener, metadata=parquet.metadata)
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise InputError(f"{path} is not a Parquet file, or is truncated or damaged ({error})") from None


def _column_types(parquet: pq.ParquetFile) -> dict[str, pa.DataType]:
    fields = [field for field in parquet.schema_arrow if not _UNNAMED_INDEX.fullmatch(field.name)]
    return {field.name: canonical_type(field.type) for field in fields}


def _file_types(file: InputFile, parquet: pq.ParquetFile, read_plan: ReadPlan) -> FileTypes:
    """Match a file's columns to the plan's. UUIDs count as bytes where an earlier file has bytes."""
    types = _column_types(parquet)
    for field in parquet.schema_arrow:
        if leaf_type(read_plan.seen.get(field.name) or pa.null()) == BINARY:
            types[field.name] = canonical_type(field.type, uuid=BINARY)
    return FileTypes(file, types, read_plan, partial(_is_all_null, parquet))


def _is_all_null(parquet: pq.ParquetFile, name: str) -> bool:
    """Return whether the footer shows that a column is all null."""
    metadata, paths = parquet.metadata, parquet.reader.column_paths
    if not metadata.num_rows:
        return True
    if [name] not in paths:
        return False  # A nested column's null count includes empty lists.
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        statistics = group.column(paths.index([name])).statistics
        if group.num_rows and (statistics is None or statistics.null_count != group.num_rows):
            return False
    return True


def _int96_columns(parquet: pq.ParquetFile) -> list[str]:
    paths, schema = parquet.reader.column_paths, parquet.schema
    return list(
        dict.fromkeys(path[0] for leaf, path in enumerate(paths) if schema.column(leaf).physical_type == "INT96")
    )


def _nanosecond_types(parquet: pq.ParquetFile, reopen: Reopen, names: Collection[str]) -> dict[str, pa.DataType]:
    """Return the types of the named INT96 columns whose first rows need nanoseconds, and fit them.

    Microseconds hold any year, but nanoseconds only 1678 to 2261.
    """
    folded, types = {name.casefold() for name in names}, {}
    stored = [name for name in _int96_columns(parquet) if name.casefold() in folded]
    if not (stored and parquet.metadata.num_rows):
        return {}
    micros, nanos = (
        next(reopen(coerce_int96_timestamp_unit=unit).iter_batches(_SAMPLE_ROWS, columns=stored))
        for unit in ("us", "ns")
    )
    for name in stored:
        fine = canonical(nanos[name])
        coarse, too_far = cast_exactly(canonical(micros[name]), fine.type)
        if not too_far and not coarse.equals(fine):
            types[name] = fine.type
    return types


def _take_nanoseconds(columns: dict[str, pa.Array], nanos: pa.RecordBatch, types: FileTypes) -> list[RowError]:
    """Replace columns by their nanosecond versions in place, and return errors for the rows that overflow."""
    row_errors = []
    for name in nanos.schema.names:
        known_as, fine = types.names[name], canonical(nanos[name])
        _, overflows = cast_exactly(columns[name], fine.type)
        for row_error in overflows:
            advice = f"`types: {{{known_as}: timestamp}}` reads any year, in microseconds"
            is_declarable = pa.types.is_timestamp(leaf_type(fine.type))
            row_errors.append((row_error.with_advice(advice) if is_declarable else row_error).with_subject(known_as))
            fine = fine.take(pa.array(np.arange(len(fine)), mask=np.isin(np.arange(len(fine)), row_error.rows)))
        columns[name] = fine
    return row_errors


def _row_groups(parquet: pq.ParquetFile, byte_range: ByteRange) -> Iterator[tuple[int, int, int]]:
    """Yield the index of each row group in a byte range, the number of rows before it, and its number of rows."""
    before, total, size = 0, max(parquet.metadata.num_rows, 1), byte_range.file.size
    for index in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(index).num_rows
        # A group belongs to the byte range that its first row would lie in if all rows were of one size.
        offset = min(max(size * before // total, 0), size - 1)
        if count and 0 <= offset - byte_range.start < byte_range.size:
            yield index, before, count
        before += count


def _uuid_paths(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    """Yield `path` if `kind` holds UUIDs, or else the paths of the UUID fields inside it."""
    yield from _differing_paths(path, canonical_type(kind), canonical_type(kind, uuid=BINARY))


def _differing_paths(path: tuple[str, ...], as_text: pa.DataType, as_bytes: pa.DataType) -> Iterator[tuple[str, ...]]:
    if as_text == as_bytes:
        return
    if not pa.types.is_struct(leaf_type(as_text)):
        yield path
        return
    for one, other in zip(leaf_type(as_text), leaf_type(as_bytes), strict=True):
        yield from _differing_paths((*path, one.name), one.type, other.type)
