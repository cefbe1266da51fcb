"""The `parquet` format. Workers share a large file by its row groups."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import canonical, canonical_type
from recordmill.transforms.read.reader import ColumnTypes, InputFile, Part, Reader, Rows
from recordmill.transforms.read.tables import MOST_ROWS, at_least, floor_of, is_packed, open_seekable, row_positions

_SIGNATURE = b"PAR1"
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class ParquetReader(Reader):
    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        if not file.size:
            return None
        if is_packed(file.path, _SIGNATURE):
            return {}
        with _open(file.path) as parquet:
            fields = [field for field in parquet.schema_arrow if not _UNNAMED_INDEX.fullmatch(field.name)]
        return Rows({field.name: pa.nulls(0, canonical_type(field.type)) for field in fields}, np.zeros(0, np.int64))

    def divisible(self, file: InputFile) -> bool:
        return not is_packed(file.path, _SIGNATURE)

    def read_part(self, part: Part) -> Iterator[Rows]:
        file = part.file
        if not file.size:
            return
        with _open(file.path) as parquet:
            names = self._names(file.path, parquet.schema_arrow.names)
            before, total = 0, parquet.metadata.num_rows
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                # A group belongs to the byte range that its first row would lie in if all rows were of one size.
                if group.num_rows and 0 <= file.size * before // total - part.start < part.size:
                    done = before
                    for batch in parquet.iter_batches(self._batch_rows(group, names), [index], names, False):
                        yield self._rows(batch, names, file, done)
                        done += len(batch)
                before += group.num_rows

    def _names(self, path: str, names: list[str]) -> list[str]:
        self.check_columns(path, names)
        wanted = Counter(name for name in names if self.wants(name) and not _UNNAMED_INDEX.fullmatch(name))
        for name, count in wanted.items():
            if count > 1:
                raise InputError(f"{path}: {count} columns are named {name!r}")
        return list(wanted)

    def _batch_rows(self, group: pq.RowGroupMetaData, names: list[str]) -> int:
        prefixes = tuple(f"{name}." for name in names)
        chunks = [group.column(index) for index in range(group.num_columns)]
        size = sum(
            max(chunk.total_uncompressed_size, 8 * chunk.num_values, _repeated_size(chunk))
            for chunk in chunks
            if f"{chunk.path_in_schema}.".startswith(prefixes)
        )
        return min(max(self.block_bytes * group.num_rows // max(size, 1), 1), MOST_ROWS)

    def _rows(self, batch: pa.RecordBatch, names: list[str], file: InputFile, before: int) -> Rows:
        columns = {name: at_least(canonical(batch[name]), floor_of(self.reading, name)) for name in names}
        for column in columns.values():
            column.validate(full=True)  # Parquet's reader does not check that strings are UTF-8.
        return Rows(columns, row_positions(file, before, len(batch)))


def _repeated_size(chunk: pq.ColumnChunkMetaData) -> int:
    """About what a chunk of strings unpacks to, which a dictionary of a few long ones hides."""
    statistics = chunk.statistics
    if chunk.physical_type != "BYTE_ARRAY" or statistics is None:
        return 0
    # Writers leave out the bounds when they are kilobytes long.
    return chunk.num_values * (
        (len(statistics.min_raw) + len(statistics.max_raw)) // 2 if statistics.has_min_max else 4096
    )


@contextmanager
def _open(path: str) -> Iterator[pq.ParquetFile]:
    with open_seekable(path, _SIGNATURE) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is not a Parquet file, or is truncated or damaged ({error})") from None
