"""The reader of the `pickle` format.

A kernel reads plain lists of numbers. An unpickler in a helper process reads everything else.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import empty
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.runtime.offload import offload
from recordmill.transforms.sources.formats.pickle.dumps import Dumps, open_at, parse_at
from recordmill.transforms.sources.formats.pickle.numbers import HEAD_BYTES, NumberDump, may_be_numbers, read_numbers
from recordmill.transforms.sources.formats.pickle.tables import AT_ADVICE, NOT_A_DICT, Column
from recordmill.transforms.sources.formats.tables import planned_type, promote, row_positions, type_families
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import ColumnTypes, Reader, Rows
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.storage.streams import compression_of

_PEEK_BYTES = 512 << 10
"""The size of the largest file that `peek` loads to find its columns."""
_STEP_BYTES = 32 << 20
"""The approximate number of bytes to load at once from a file of many tables."""
Table = Mapping[str, Column | NumberDump]


class PickleReader(Reader):
    """The reader of `pickle`. One worker reads each file."""

    has_headers = True

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        if file.size <= _PEEK_BYTES:
            with open_at(file.path, 0) as stream:
                if len(stream.read(_PEEK_BYTES + 1)) <= _PEEK_BYTES:
                    return super().peek(file)
        return dict.fromkeys(self.options.columns or ())

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        file, before = byte_range.file, 0
        for table in [self._named_table(file)] if self.options.columns else self._tables(file):
            lengths = {len(column) for column in table.values()}
            if len(lengths) > 1:
                counts = ", ".join(f"{name} has {len(column)}" for name, column in list(table.items())[:20])
                raise InputError(f"{file.path}: the columns differ in their number of rows: {counts}")
            if length := max(lengths, default=0):
                self.check_columns(file, table)
                bad_values = self._rows_to_reject(table)
                for start, stop in pairwise([*self._batch_starts(table, length), length]):
                    yield self._rows(table, bad_values, file, before, start, stop)
                before += length

    def _batch_starts(self, table: Table, length: int) -> Sequence[int]:
        """Return the first row of each batch. Equal rows need no array of sizes, which may outweigh the data."""
        sizes = 64 + sum(column.sizes() for column in table.values())
        if isinstance(sizes, int):
            return range(0, length, max(self.block_bytes // sizes, 1))
        return np.flatnonzero(np.diff(np.cumsum(sizes) // self.block_bytes, prepend=-1)).tolist()

    def _tables(self, file: InputFile) -> Iterator[Table]:
        """Yield the table in each dump, for a source without `columns`."""
        offset: int | None = 0
        before = 0
        while offset is not None:
            # Seeking in a compressed file decompresses everything before the offset, so the steps grow.
            step = max(_STEP_BYTES, offset // 4 if compression_of(file.path) else 0)
            tables, offset = offload(
                Dumps.tables, Dumps(file.path, offset, before, self.read_plan), step, size=file.size
            )
            before += len(tables)
            tables.reverse()
            while tables:
                yield tables.pop()

    def _named_table(self, file: InputFile) -> Table:
        """Return the table of a source with `columns`: one dump for each column, or one dump that holds them all."""
        names, path = self.options.columns, file.path
        if parse_at(self.options.at):
            picked = offload(Dumps.selected_columns, Dumps(path, 0, 0, self.read_plan), size=file.size)
            return dict(zip(names, picked, strict=False))
        columns: list[Column | NumberDump] = []
        offset, dumps = 0, 0
        rest = self._numeric_rest(file, 0)
        while rest is None or len(rest):
            following = Dumps(path, offset, dumps, self.read_plan)
            if len(columns) == len(names):
                dumps = offload(Dumps.count, following, size=file.size)
                break
            numbers = None if rest is None else read_numbers(rest)
            loaded: Sequence[Column | NumberDump]
            # A file's only list may hold a column for each name.
            if numbers and (dumps or len(names) == 1 or numbers.end < len(numbers.data)):
                loaded, end = [numbers], offset + numbers.end
            else:
                loaded, end = offload(Dumps.next_columns, following, size=file.size)
            rest = self._numeric_rest(file, end) if rest is None else rest[end - offset :]
            columns, offset, dumps = [*columns, *loaded], end, dumps + 1
        if dumps and (len(columns) < len(names) or dumps > len(names)):
            raise InputError(
                f"{path} holds {dumps} dump{'s' * (dumps > 1)}, but `columns` names {len(names)}; "
                f"it takes one dump for each name, or one tuple with an item for each; {AT_ADVICE}"
            )
        return dict(zip(names, columns, strict=False))

    def _numeric_rest(self, file: InputFile, offset: int) -> NDArray[np.uint8] | None:
        """Return the bytes from `offset` on, or None if they cannot start a plain list of numbers."""
        with open_at(file.path, offset) as stream:
            if (head := stream.peek(HEAD_BYTES)) and not may_be_numbers(head):
                return None
            if compression_of(file.path) or file.encoded:
                return np.frombuffer(stream.read(), np.uint8)
            data = empty(max(file.size - offset, 0), np.uint8)
            return data[: stream.readinto(data.data)]

    def _rows_to_reject(self, table: Table) -> list[tuple[int, Any, str]]:
        """Return the rows to reject in order, each with its reason and message."""
        usage, found = Usage(self.read_plan), {}
        for name, column in reversed(list(table.items())):
            if isinstance(column, Column) and (
                name == NOT_A_DICT or usage.has_user_function or usage.uses_column(name)
            ):
                found.update(column.bad_values)
        return sorted((row, reason, message) for row, (reason, message, _) in found.items())

    def _rows(
        self, table: Table, bad_values: list[tuple[int, Any, str]], file: InputFile, before: int, start: int, stop: int
    ) -> Rows:
        """Return the rows from `start` to `stop` of a table that follows `before` other rows of the file."""
        columns = {
            name: promote(column.rows(start, stop), planned_type(self.read_plan, name))
            for name, column in table.items()
            if name != NOT_A_DICT
        }
        here = bad_values[bisect_left(bad_values, (start,)) : bisect_left(bad_values, (stop,))]
        messages = {row - start: message for row, _, message in here}
        original = partial(_original_row, table, columns, start)
        row_errors = [
            RowError(
                np.array([row - start for row, row_reason, _ in here if row_reason == reason]),
                reason,
                messages.__getitem__,
                original,
            )
            for reason in sorted({reason for _, reason, _ in here})
        ]
        position = row_positions(file, before + start, stop - start)
        columns |= self.absent_columns(table, stop - start)
        return Rows(dict(columns), position, row_errors, type_families=type_families(columns, self.read_plan))


def _python_value(column: pa.Array, row: int) -> Any:
    try:
        return column[row].as_py()
    except OverflowError:  # A date that Python cannot hold.
        return column[row : row + 1].to_string(skip_new_lines=True)


def _original_row(table: Table, columns: dict[str, pa.Array], start: int, row: int) -> Any:
    """Return a row as the pickle has it, with the values that its columns could not hold."""
    values = {name: _python_value(column, row) for name, column in columns.items()}
    for name, column in table.items():
        if isinstance(column, Column) and start + row in column.bad_values:
            values[name] = column.bad_values[start + row][2]
    return values.get(NOT_A_DICT, values)
