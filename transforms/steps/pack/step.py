"""The `pack` step.

The rows are read once, and pass through two shuffles as narrow integers. The first is a prefix sum, which gives each
row its offset in its split's stream of items. The rows are then cut into pieces. The second brings together the pieces
of each window, a fixed range of that stream, and every window is packed by itself. So the sequences depend only on the
data, and not on the workers.

In the stream, a row takes up its weight. With one length that is its number of items. With several, it is the largest
share of a length that the row takes, so a window gives a bounded number of sequences however uneven the rows are.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location, SpecError, error_location
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps.sequences import PackedColumns
from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.accounting.counts import Count, Tokens
from recordmill.transforms.kernels.arrays import Indices, Mask, items_of, number_array, ranges, sums_of
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.hidden_columns import (
    FIRST_ROW,
    SOURCE_ROWS,
    unpadded_length_name,
    with_source_positions,
)
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.prefix_sums import OFFSET, STREAM, WEIGHT
from recordmill.transforms.shuffle.runs import integers_of, keys_of
from recordmill.transforms.steps.base.column import ColumnInfo, Origin, new_levels
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import ROWS, keyed, run_offsets
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import Keyed, PrefixSumStep
from recordmill.transforms.steps.pack import columns as lists
from recordmill.transforms.steps.pack.best_fit import best_fit
from recordmill.transforms.steps.pack.padding import Padding
from recordmill.transforms.steps.pack.pieces import Pieces
from recordmill.transforms.steps.pack.several_lengths import fill_sequences, shares_of
from recordmill.transforms.text.layout import any_in_each

WINDOW_ITEMS, WINDOW_SEQUENCES = 1 << 21, 16
"""A window holds about this many items, and at least this many sequences. Changing either changes the records."""
_SALT = 0x7061636B
_PIECE_BYTES = 128
_UNTRAINED = {"mask": 0, "labels": NO_LABEL}


class Pack(PrefixSumStep[models.Pack]):
    """Join rows into sequences, in stream order. Empty rows, and those in a dropped sequence, are filtered."""

    def __init__(self, options: models.Pack, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        if spec.output.shards == "per_file":
            raise SpecError("a packed record holds rows of several files, so `shards: per_file` cannot go with `pack`")
        self.groups, self.seed, self.split_names = options.groups, spec.seed, spec.split_names
        self.lengths = [group.length for group in self.groups]
        self.length = max(self.lengths)
        """The weight of a full sequence."""
        self.window = self.length * max(WINDOW_ITEMS // sum(self.lengths), WINDOW_SEQUENCES)
        self._has_own_lengths = isinstance(options.length, dict)
        self._padding = Padding.of(options, spec)
        self._untrained: dict[str, int] = {}
        """The value that marks an untrained token in each loss column."""
        self._rejects_by_default = False
        """Whether long rows are rejected only because a cut would separate an answer from its question."""

    def bind(self, scope: Scope) -> None:
        key = "length" if self._has_own_lengths else "columns"
        columns = {name: scope.read(name, key) for name in self.options.packed_columns}
        scope.read_split()
        scope.drop_other_columns()
        for group in self.groups:
            levels = new_levels((*self.at, group.names))
            lengths = self._length_column(group) if self.options.pads else None
            for name in group.added:
                info = ColumnInfo(levels=levels, length_column=lengths)
                scope.write(name, Origin.COMPUTED, *columns.values(), info=info)
            for column in map(columns.__getitem__, group.names):
                info = replace(column.info, derived=True, exploded=False, levels=levels, length_column=lengths)
                scope.write(column.name, Origin.GROUPED, column, info=info, paths=column.paths)

        infos = {column.name: column.info for column in columns.values()}
        for name, info in infos.items():
            if info.is_padded:
                raise SpecError(
                    f"{name!r} is already padded, so its padding would be packed as if it were text; "
                    "leave the padding to this step",
                    (*self.at, key),
                )
        self._padding = self._padding.with_columns(infos)
        for vocabulary in self._padding.vocabularies.values():
            scope.use_vocabulary(vocabulary)
        self._untrained = _untrained_values(infos)
        has_answers = self._has_own_lengths or any(info.loss for info in infos.values())
        self._rejects_by_default = has_answers and self.options.how != "concatenate" and self.options.too_long is None

    def partition(self, batch: Batch, context: StepContext) -> Iterator[Keyed]:
        batch = self._check_rows(batch, context)
        sizes, columns = self._sizes(batch), dict(batch.columns)
        self._count_tokens(Tokens.IN, batch.split, sizes, context)
        if self.options.too_long == "truncate" and (sizes > np.c_[self.lengths]).any():
            kept = np.minimum(sizes, np.c_[self.lengths])
            self._count_tokens(Tokens.TRUNCATED, batch.split, sizes - kept, context)
            sizes = kept
            for group, each in zip(self.groups, sizes, strict=True):
                columns |= {name: lists.truncate(columns[name], each) for name in group.names}
        hidden = dict(batch.hidden)
        if context.makes_records and SOURCE_ROWS not in hidden:
            hidden[SOURCE_ROWS] = number_array(batch.position)
        rows = replace(batch, columns={name: lists.narrow(column) for name, column in columns.items()}, hidden=hidden)
        keys = batch.position
        if self.options.shuffle:
            keys = combine(self.seed ^ _SALT, batch.position, *batch.child_indices)
        weights = shares_of(sizes, self.lengths).max(axis=0)
        yield STREAM, keyed(rows.to_table(), keys).append_column(WEIGHT, number_array(weights))

    def repartition(self, table: pa.Table) -> Iterator[Keyed]:
        rows, offsets, start = with_source_positions(Batch.from_table(table)), integers_of(table, OFFSET), 0
        for chunk in rows.slices(_PIECE_BYTES * (self._sizes(rows)[0] // self.length + 1)):
            starts = offsets[start : start + len(chunk)]
            start += len(chunk)
            taken = starts % self.length if self.options.how == "concatenate" else np.zeros_like(starts)
            pieces = Pieces.cut(chunk, starts, self.length - taken, self.length)
            windows = pieces.offsets // self.window * len(self.split_names) + pieces.rows.split
            yield ROWS, keyed(pieces.to_table(), windows)

    def merge(self, bucket: Bucket, context: StepContext) -> Iterator[Batch]:
        table = bucket.table(ROWS)
        if table is None:
            return
        pieces, windows = Pieces.from_table(table), keys_of(table)
        order = sort_order(windows, pieces.offsets)
        if not len(order):
            yield self._make_sequences(pieces, order, 0, context)
        for start, stop in pairwise(run_offsets(windows[order]).tolist()):
            window = pieces.take(order[start:stop])
            if self.options.how != "concatenate":
                sizes = self._sizes(window.rows)
                numbers = fill_sequences(sizes, self.lengths) if len(sizes) > 1 else best_fit(sizes[0], self.length)
                by_sequence = sort_order(numbers)
                window, numbers = window.take(by_sequence), numbers[by_sequence]
            else:
                window = window if self.options.pads else self._drop_remainder(window, context)
                numbers = window.offsets % self.window // self.length
            if self._untrained:
                window, numbers = self._drop_untrained(window, numbers, context)
            # Any two sequences of a window weigh more than `length`, so there are fewer than this many.
            most = 2 * (self.window // self.length + 2)
            yield self._make_sequences(window, numbers, int(windows[order[start]]) * most, context)

    def _sizes(self, rows: Batch) -> Indices:
        """Return the number of items in each row, with one array for each group of columns."""
        return np.array([lists.lengths_of(rows.columns[group.names[0]]) for group in self.groups])

    def _length_column(self, group: PackedColumns) -> str:
        return unpadded_length_name(f"{self.stage.name} {group.names[0]}")

    def _check_rows(self, batch: Batch, context: StepContext) -> Batch:
        """Filter empty rows and reject invalid ones. Return the others' packed columns."""
        columns, row_errors = {}, []
        for name in self.options.packed_columns:
            columns[name], found = lists.flat_lists(name, batch.column(name))
            row_errors += found
        batch = batch.with_columns(columns)
        sizes = self._sizes(batch)
        for group, each in zip(self.groups, sizes, strict=True):
            row_errors += lists.check_equal_lengths({name: lists.lengths_of(columns[name]) for name in group.names})
            if self.options.too_long == "reject" or self._rejects_by_default:
                row_errors += self._too_long_errors(group, each)
        return context.filter(batch, np.any(sizes, axis=0), row_errors).select(columns)

    def _too_long_errors(self, group: PackedColumns, sizes: Indices) -> list[RowError]:
        subject = group.names[0] if self._has_own_lengths else "the row"
        advice = "; raise `length`, or add `too_long: truncate` to keep its start" * self._rejects_by_default
        return row_errors_at(
            np.flatnonzero(sizes > group.length),
            Reason.WRONG_SHAPE,
            lambda row: f"{subject} has {sizes[row]:,} items, more than the {group.length:,} of a sequence{advice}",
        )

    def _drop_remainder(self, window: Pieces, context: StepContext) -> Pieces:
        """Drop the pieces of an unfinished sequence, which only the last window of a split can have."""
        sizes = self._sizes(window.rows)
        end = int(window.offsets[-1] + sizes[0, -1])
        kept = int(np.searchsorted(window.offsets, end - end % self.length))
        context.count(Count.FILTERED, window.is_first[kept:].sum())
        self._count_tokens(Tokens.REMAINDER, window.rows.split[kept:], sizes[:, kept:], context)
        return window.take(slice(0, kept))

    def _drop_untrained(self, window: Pieces, numbers: Indices, context: StepContext) -> tuple[Pieces, Indices]:
        """Drop the sequences that a cut has left without a trained token."""
        kept = _is_in_trained_sequence(window, numbers, self._untrained)
        if kept.all():
            return window, numbers
        context.count(Count.FILTERED, window.is_first[~kept].sum())
        self._count_tokens(Tokens.TRUNCATED, window.rows.split[~kept], self._sizes(window.rows)[:, ~kept], context)
        return window.take(np.flatnonzero(kept)), numbers[kept]

    def _make_sequences(self, pieces: Pieces, numbers: Indices, first: int, context: StepContext) -> Batch:
        """Join pieces, which have the ascending `numbers` of their sequences, into rows with positions from `first`."""
        bounds, sizes = run_offsets(numbers), self._sizes(pieces.rows)
        first_pieces, used = bounds[:-1], np.array([sums_of(each, bounds) for each in sizes])
        split = pieces.rows.split[first_pieces]
        # A sequence counts as its first piece: an existing row if the piece starts one, and otherwise an added row.
        context.count(Count.ADDED, (~pieces.is_first[first_pieces]).sum())
        context.count(Count.MERGED, np.delete(pieces.is_first, first_pieces).sum())
        self._count_tokens(Tokens.PACKED, split, used, context)
        self._count_tokens(Tokens.PADDING, split, np.c_[self.lengths] - used, context)
        columns: dict[str, pa.Array] = {}
        hidden = pieces.hidden_lists(bounds) | {FIRST_ROW: number_array(pieces.rows.position[first_pieces])}
        for group, own_sizes, own_used in zip(self.groups, sizes, used, strict=True):
            items = {name: items_of(pieces.rows.columns[name])[1] for name in group.names}
            fills = {name: self._fill(name, lists.wide_type(items[name].type), context) for name in items}
            if group.segment_ids is not None:
                segments = ranges(np.ones_like(first_pieces), np.diff(bounds))
                items[group.segment_ids] = number_array(np.repeat(lists.narrow_numbers(segments), own_sizes))
            if group.positions is not None:
                items[group.positions] = number_array(ranges(np.zeros_like(own_sizes), own_sizes))
            fills |= dict.fromkeys(group.added, pa.scalar(0, pa.int64()))
            columns |= {name: lists.pad(each, own_used, group.length, fills[name]) for name, each in items.items()}
            hidden[self._length_column(group)] = number_array(own_used)
        return Batch(columns, first + numbers[first_pieces], split, hidden=hidden)

    def _fill(self, name: str, kind: pa.DataType, context: StepContext) -> pa.Scalar | None:
        if not self.options.pads:
            return None
        with error_location(*self.at, "fill", name):
            return lists.fill_value(self._padding.value(name, kind, context.bundle.artifacts), kind)

    def _count_tokens(self, what: Tokens, splits: Indices, tokens: Indices, context: StepContext) -> None:
        """Count the rows' tokens, of which there is one array for each group of columns."""
        for split in np.unique(splits).tolist():
            for group, each in zip(self.groups, tokens, strict=True):
                column = group.names[0] if self._has_own_lengths else None
                context.counter.count_tokens(
                    self.stage, self.split_names[split], what, each[splits == split].sum(), column
                )


def _untrained_values(columns: Mapping[str, ColumnInfo]) -> dict[str, int]:
    """Return the value that marks an untrained token in each loss mask and each column of labels."""
    forms = {name: info.loss.form for name, info in columns.items() if info.loss}
    return {name: _UNTRAINED[form] for name, form in forms.items() if form in _UNTRAINED}


def _is_in_trained_sequence(pieces: Pieces, numbers: Indices, untrained: Mapping[str, int]) -> Mask:
    """Return the pieces whose sequence has a trained token. `numbers` are their sequences, in ascending order."""
    trained = np.zeros(len(numbers), np.bool_)
    for name, value in untrained.items():
        offsets, items = items_of(pieces.rows.columns[name])
        trained |= any_in_each(items.to_numpy(zero_copy_only=False) != value, offsets)
    bounds = run_offsets(numbers)
    return np.repeat(sums_of(trained, bounds) > 0, np.diff(bounds))
