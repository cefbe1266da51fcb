"""Read serialized Examples and SequenceExamples into Arrow columns, with protobuf's semantics."""

import numpy as np
import pyarrow as pa

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    Indices,
    Mask,
    empty,
    list_array,
    number_array,
    numbers_of,
    offsets_from,
    ranges,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.records.decode.wire import BYTES, FLOATS, INTS, NO_KIND, collect, index_records
from recordmill.transforms.rows.row_errors import RowError, row_errors_at

KINDS = {"int64": INTS, "float32": FLOATS, "bytes": BYTES}
_NAMES = {tag: name for name, tag in KINDS.items()}
_ROW, _IS_LIST, _KEY_START, _KEY_END, _FIRST_CELL, _END_CELL = range(6)
"""The columns of the index's table of entries."""


class ParsedRecords:
    """A validated and indexed batch of records. Only the features that are asked for are copied out."""

    def __init__(self, payloads: Spans) -> None:
        self.data, self.index = payloads.data, index_records(payloads)
        entries, malformed = self.index.entries, self.index.malformed
        rows = entries[:, _ROW]
        keys = Spans(self.data, entries[:, _KEY_START], entries[:, _KEY_END]).to_array(BINARY).dictionary_encode()
        names, codes = Spans.of(keys.dictionary), numbers_of(keys.indices, np.int32)
        if len(unreadable := names.not_utf8()):
            malformed[rows[np.isin(codes, unreadable)]] = True
        self.row_errors = row_errors_at(
            np.flatnonzero(malformed), Reason.BAD_RECORD, "the record is neither an Example nor a SequenceExample"
        )
        # Each name has two groups of entries: features, then feature lists. Malformed records go into one more.
        groups, group_count = 2 * codes + entries[:, _IS_LIST], 2 * len(names)
        if self.row_errors:
            groups[malformed[rows]] = group_count
        order = np.argsort(groups.astype(np.min_scalar_type(group_count)), kind="stable")
        bounds = offsets_from(np.bincount(groups, minlength=group_count)[:group_count])
        self.keys = {
            (names.item(group // 2).decode(), bool(group % 2)): order[bounds[group] : bounds[group + 1]]
            for group in np.flatnonzero(np.diff(bounds)).tolist()
        }
        """The indices of the entries for each (name, whether it is a feature list)."""

    def __len__(self) -> int:
        return len(self.index.malformed)

    def feature(self, name: str, *, is_feature_list: bool) -> "StoredFeature":
        """Return a feature or feature list of all the records. It need not occur in any."""
        entries = self.index.entries.take(self.keys.get((name, is_feature_list), np.zeros(0, np.int64)), axis=0)
        if not (last := np.diff(entries[:, _ROW], append=-1) != 0).all():
            entries = entries[last]  # If a record repeats a key, the last entry wins.
        rows, firsts = entries[:, _ROW], entries[:, _FIRST_CELL]
        if not is_feature_list:
            cells = np.full(len(self), -1)
            cells[rows] = firsts
            return StoredFeature(self, cells)
        lengths, present = np.zeros(len(self), np.int64), np.zeros(len(self), np.bool_)
        lengths[rows], present[rows] = entries[:, _END_CELL] - firsts, True
        return StoredFeature(self, ranges(firsts, lengths[rows]), offsets_from(lengths), present)


class StoredFeature:
    """One feature or feature list of a batch. A cell is one Feature message, and the cells' kinds may differ."""

    def __init__(
        self, records: ParsedRecords, cells: Indices, steps: Indices | None = None, present: Mask | None = None
    ) -> None:
        self._records, self._cells, self._steps, self._present = records, cells, steps, present
        table = records.index.cells
        found = table.take(cells, axis=0) if len(table) else np.zeros((len(cells), 2), np.int64)
        self._kinds, self.counts = found[:, 0] * (cells >= 0), found[:, 1] * (cells >= 0)

    def kinds(self) -> list[str]:
        """Return the kinds that hold values, in order of first appearance, or else that of the first empty list."""
        tags = self._kinds[self.counts > 0]
        tags = tags if len(tags) else self._kinds[self._kinds != NO_KIND][:1]
        return sorted((name for name, tag in KINDS.items() if tag in tags), key=lambda n: (tags == KINDS[n]).argmax())

    def has_kind(self) -> Mask:
        """Return a mask of the cells that hold a list, even an empty one."""
        return self._kinds != NO_KIND

    def records(self) -> int:
        """Return how many records have the feature with a kind, or have the feature list."""
        return int((self.has_kind() if self._present is None else self._present).sum())

    def cells(self, kind: str | None) -> pa.Array:
        """Return a list for each record or step. Values of another kind are null, but an empty list fits any kind."""
        tag = KINDS[kind] if kind else NO_KIND
        matching = self._kinds == tag
        offsets = offsets_from(self.counts * matching)
        valid = (matching | (self.counts == 0)) & self.has_kind()
        return list_array(offsets, self._items(tag, int(offsets[-1])), _none_if_all_valid(valid))

    def cells_of_kind(self, kind: str) -> Indices:
        """Return the indices of the cells that hold values of a kind."""
        return np.flatnonzero((self._kinds == KINDS[kind]) & (self.counts > 0))

    def mismatches(self, kind: str | None) -> list[RowError]:
        """Return row errors for the cells that hold values of another kind."""
        return row_errors_at(
            np.flatnonzero((self._kinds != KINDS.get(kind or "", NO_KIND)) & (self.counts > 0)),
            Reason.WRONG_TYPE,
            lambda cell: f"found {_NAMES[self._kinds[cell]]} values where the feature has {kind}",
        )

    def by_record(self, cells: pa.Array, row_errors: list[RowError]) -> tuple[pa.Array, list[RowError]]:
        """Convert a value and row errors for each cell to a column and row errors for each record."""
        if self._steps is None:
            return cells, row_errors
        column = list_array(self._steps, cells, _none_if_all_valid(self._present))
        return column, [f.for_lists(self._steps) for f in row_errors]

    def _items(self, tag: int, count: int) -> pa.Array:
        if tag == NO_KIND:
            return pa.nulls(0)
        data, index = self._records.data, self._records.index
        out = empty(count, np.float32) if tag == FLOATS else empty(2 * count if tag == BYTES else count)
        collect(data, index.cells.ravel(), index.runs.ravel(), self._cells, tag, out.view(np.uint8))
        return Spans(data, out[::2], out[1::2]).to_array(BINARY) if tag == BYTES else number_array(out)


def _none_if_all_valid(valid: Mask | None) -> Mask | None:
    return None if valid is None or valid.all() else valid
