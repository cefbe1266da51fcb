"""This module reads the `parquet` format. Workers share a large file by its row groups."""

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
from recordmill.transforms.rows.cells.exact import cast_exactly
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.uuids import uuid_paths
from recordmill.transforms.sources.absence import absent_column, absent_field, has_field
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.formats.parquet_sizes import BatchSizes
from recordmill.transforms.sources.formats.table_types import FileTypes
from recordmill.transforms.sources.formats.tables import is_packed, open_seekable
from recordmill.transforms.sources.parts import InputFile, Part
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.widening import Widened

_SIGNATURE = b"PAR1"
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_SAMPLE_ROWS = 8192

Reopen = Callable[..., pq.ParquetFile]


class ParquetReader(Reader):
    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        if not file.size:
            return None
        with self._open(file.path) as (parquet, reopen):
            types = _types(parquet) | _nanosecond_types(parquet, reopen, self.read_plan.names)
            return Rows({name: pa.nulls(0, kind) for name, kind in types.items()}, np.zeros(0, np.int64))

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[Widened]:
        if file.size:
            with self._open(file.path) as (parquet, _):
                found = _file_types(file, parquet, read_plan).widened(parquet.metadata.num_rows)
            yield found

    def uuids(self, files: Sequence[InputFile]) -> frozenset[FieldPath]:
        file = next((file for file in files if file.size), None)
        if file is None:
            return frozenset()
        with self._open(file.path) as (parquet, _):
            return frozenset(path for field in parquet.schema_arrow for path in uuid_paths((field.name,), field.type))

    def divisible(self, file: InputFile) -> bool:
        return not is_packed(file.path, _SIGNATURE)

    def read_part(self, part: Part) -> Iterator[Rows]:
        file = part.file
        if not file.size:
            return
        with self._open(file.path) as (parquet, reopen):
            types = _file_types(file, parquet, self.read_plan)
            names, absent = self._names(file.path, parquet.schema_arrow.names, types), self._absent(file, types)
            types.check()
            for name in absent if parquet.metadata.num_rows else ():
                if name in self.read_plan.expected:
                    raise InputError(f"{file.path}: {absent_column(name, file, self.read_plan)}")
            if parquet.metadata.num_rows:
                self._check_fields(file, parquet.schema_arrow, types)
            sizes = BatchSizes(parquet, reopen, names, self.block_bytes)
            fine = self._in_nanoseconds(parquet, reopen, names, types)
            for index, before, count in _row_groups(parquet, part):
                step, done = sizes.rows_for(index), before
                nanos = fine and reopen(coerce_int96_timestamp_unit="ns").iter_batches(step, [index], fine, False)
                for batch in parquet.iter_batches(step, [index], names, False):
                    columns, faults = {name: self._column(types.names[name], batch[name]) for name in names}, []
                    for column in columns.values():
                        column.validate(full=True)  # Parquet's reader does not check that strings are UTF-8.
                    if nanos:
                        faults = _take_nanoseconds(columns, next(nanos), types)
                    rows = types.rows(columns, done, len(batch), absent)
                    yield replace(rows, faults=[*faults, *rows.faults])
                    sizes.last, done = batch, done + len(batch)
                if done != before + count:
                    raise InputError(f"{file.path} is damaged: a group of {count} rows holds {done - before}")

    def _column(self, name: str, stored: pa.Array) -> pa.Array:
        """Return a column in its canonical type. UUIDs stay bytes where the plan has bytes, or no such column."""
        read_plan = self.read_plan
        if read_plan.fields is not None and leaf_type(read_plan.seen.get(name, BINARY)) == BINARY:
            return canonical(stored.cast(canonical_type(stored.type, uuid=BINARY)))
        if stored.type == pa.binary(16) and (name,) in read_plan.uuids:
            stored = pa.ExtensionArray.from_storage(pa.uuid(), stored)
        return canonical(stored)

    def _names(self, path: str, names: list[str], types: FileTypes) -> list[str]:
        """Return the columns to read, as the file spells them."""
        wanted = Counter(name for name in names if name in types.names and self.wants(types.names[name]))
        for name, count in wanted.items():
            if count > 1:
                raise InputError(f"{path}: {count} columns are named {name!r}")
        return list(wanted)

    def _absent(self, file: InputFile, types: FileTypes) -> list[str]:
        """Return the plan's columns that the file lacks. A file with none that the spec needs does not belong."""
        if self.read_plan.required.isdisjoint(types.types):
            self.check_columns(file, types.types)
        lacking = [name for name in self.read_plan.seen if name not in types.types and name != FILE_COLUMN]
        placed = self.read_plan.from_places
        return [name for name in lacking if self.wants(name) and self._is_used(name) and name not in placed]

    def _check_fields(self, file: InputFile, schema: pa.Schema, types: FileTypes) -> None:
        """Stop if a file has a column of objects without an expected field."""
        for path in sorted(self.read_plan.expected_fields):
            kinds = [column.type for column in schema if types.names.get(column.name) == path[0]]
            if any(pa.types.is_struct(kind) and not has_field(kind, path[1:]) for kind in kinds):
                raise InputError(f"{file.path}: {absent_field(path)}")

    def _is_used(self, name: str) -> bool:
        return name in self.read_plan.required or self.read_plan.opaque or not self.read_plan.seen

    def _in_nanoseconds(self, parquet: pq.ParquetFile, reopen: Reopen, names: list[str], types: FileTypes) -> list[str]:
        """Return the INT96 columns that need nanoseconds: as in the first file or, to become text, in this one."""
        read_plan = self.read_plan
        stored = [name for name in _int96_columns(parquet) if name in names and self._is_used(types.names[name])]
        texts = [name for name in stored if read_plan.types.get(types.names[name]) == "string"]
        settled = [name for name in stored if "timestamp[ns]" in str(read_plan.seen.get(types.names[name]))]
        return [*settled, *_nanosecond_types(parquet, reopen, texts)]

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


def _types(parquet: pq.ParquetFile) -> dict[str, pa.DataType]:
    fields = [field for field in parquet.schema_arrow if not _UNNAMED_INDEX.fullmatch(field.name)]
    return {field.name: canonical_type(field.type) for field in fields}


def _file_types(file: InputFile, parquet: pq.ParquetFile, read_plan: ReadPlan) -> FileTypes:
    """Relate a file's columns to the plan's. UUIDs count as bytes where an earlier file has bytes."""
    types = _types(parquet)
    for field in parquet.schema_arrow:
        if leaf_type(read_plan.seen.get(field.name) or pa.null()) == BINARY:
            types[field.name] = canonical_type(field.type, uuid=BINARY)
    return FileTypes(file, types, read_plan, partial(_is_blank, parquet))


def _is_blank(parquet: pq.ParquetFile, name: str) -> bool:
    """Return whether the footer shows that a column has no value."""
    metadata, paths = parquet.metadata, parquet.reader.column_paths
    if not metadata.num_rows:
        return True
    if [name] not in paths:
        return False  # The counts of a nested column do not tell null from empty.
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
    """Return the types of the named INT96 columns whose first rows have digits beyond microseconds, and no far year.

    Microseconds hold any year, but nanoseconds only those from 1678 to 2261.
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


def _take_nanoseconds(columns: dict[str, pa.Array], nanos: pa.RecordBatch, types: FileTypes) -> list[Fault]:
    """Replace some columns by their nanoseconds, and return faults for the rows in which those have wrapped."""
    faults = []
    for name in nanos.schema.names:
        known_as, fine = types.names[name], canonical(nanos[name])
        _, wrapped = cast_exactly(columns[name], fine.type)
        for fault in wrapped:
            advice = f"`types: {{{known_as}: timestamp}}` reads any year, in microseconds"
            is_declarable = pa.types.is_timestamp(leaf_type(fine.type))
            faults.append((fault.advising(advice) if is_declarable else fault).about(known_as))
            fine = fine.take(pa.array(np.arange(len(fine)), mask=np.isin(np.arange(len(fine)), fault.rows)))
        columns[name] = fine
    return faults


def _row_groups(parquet: pq.ParquetFile, part: Part) -> Iterator[tuple[int, int, int]]:
    """Yield the index of each row group of the part, with the number of rows before it and in it."""
    before, total, size = 0, max(parquet.metadata.num_rows, 1), part.file.size
    for index in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(index).num_rows
        # A group belongs to the byte range that its first row would lie in if all rows were of one size.
        place = min(max(size * before // total, 0), size - 1)
        if count and 0 <= place - part.start < part.size:
            yield index, before, count
        before += count
