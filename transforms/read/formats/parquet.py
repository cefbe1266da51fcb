"""This module reads the `parquet` format. Workers share a large file by its row groups."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import canonical, canonical_type
from recordmill.transforms.read.formats.tables import (
    MOST_ROWS,
    at_least,
    floor_of,
    is_packed,
    open_seekable,
    row_positions,
)
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import ColumnTypes, Reader, Rows

_SIGNATURE = b"PAR1"
_SAMPLE_ROWS = 32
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
            before, total = 0, max(parquet.metadata.num_rows, 1)
            batch = None
            for index in range(parquet.num_row_groups):
                count = parquet.metadata.row_group(index).num_rows
                # A group belongs to the byte range that its first row would lie in if all rows were of one size.
                place = min(max(file.size * before // total, 0), file.size - 1)
                if count and 0 <= place - part.start < part.size:
                    # The footer's sizes hide what dictionaries unpack to, so the last rows read set the batch size.
                    batch = batch or next(parquet.iter_batches(_SAMPLE_ROWS, [index], names, False), None)
                    step = self.block_bytes * len(batch) // max(batch.nbytes, 1) if batch else 1
                    done = before
                    for batch in parquet.iter_batches(min(max(step, 1), MOST_ROWS), [index], names, False):
                        yield self._rows(batch, names, file, done)
                        done += len(batch)
                    if done != before + count:
                        raise InputError(f"{file.path} is damaged: a group of {count} rows holds {done - before}")
                before += count

    def _names(self, path: str, names: list[str]) -> list[str]:
        self.check_columns(path, names)
        wanted = Counter(name for name in names if self.wants(name) and not _UNNAMED_INDEX.fullmatch(name))
        for name, count in wanted.items():
            if count > 1:
                raise InputError(f"{path}: {count} columns are named {name!r}")
        return list(wanted)

    def _rows(self, batch: pa.RecordBatch, names: list[str], file: InputFile, before: int) -> Rows:
        columns = {name: at_least(canonical(batch[name]), floor_of(self.read_plan, name)) for name in names}
        for column in columns.values():
            column.validate(full=True)  # Parquet's reader does not check that strings are UTF-8.
        return Rows(columns, row_positions(file, before, len(batch)))


@contextmanager
def _open(path: str) -> Iterator[pq.ParquetFile]:
    with open_seekable(path, _SIGNATURE) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is not a Parquet file, or is truncated or damaged ({error})") from None
