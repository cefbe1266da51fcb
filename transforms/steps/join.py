"""The `join` step. A small second source is broadcast to every worker, and a large one is shuffled with the rows."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location, SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count, Stage, StageKind
from recordmill.transforms.kernels.arrays import Indices, Mask, number_array, offsets_from, take, valid_of
from recordmill.transforms.kernels.hashing import hash_keys
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import keys_of
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.input_files import LINE_COLUMN, PATH_COLUMN, InputFile
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.sources.tasks import expected_bytes
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import ROWS, equal_values, is_exact_number, key_column, keyed, run_offsets
from recordmill.transforms.steps.base.running import fit_source
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import Keyed, KeyedStep, RowEffect, SecondSourceStep, changed
from recordmill.transforms.steps.base.versions import Header

_JOINED = "joined"
"""The tag of the second source's rows in the shuffle."""
BROADCAST_BYTES = 24 << 20
"""The largest second source that is broadcast."""


class JoinIndex:
    """Rows of the second source, sorted by the hash of their key and then in source order."""

    def __init__(self, table: pa.Table) -> None:
        self.batch = Batch.from_table(table)
        self.order = sort_order(keys_of(table), self.batch.position)
        self._totals = offsets_from(self.batch.row_sizes()[self.order])
        """The prefix sums of the rows' sizes, in `order`."""
        hashes = keys_of(table)[self.order]
        offsets = run_offsets(hashes)
        self._hashes = np.append(hashes[offsets[:-1]], 0)
        """The distinct hashes, and a last entry without rows for those that are not found."""
        self._offsets = np.append(offsets, len(table))

    def candidates(self, hashes: Indices) -> tuple[Indices, Indices]:
        """Return, for each hash, where its rows start in `order` and how many there are."""
        slots = np.searchsorted(self._hashes[:-1], hashes)
        slots[self._hashes[slots] != hashes] = len(self._hashes) - 1
        return self._offsets[slots], self._offsets[slots + 1] - self._offsets[slots]

    def mean_sizes(self, starts: Indices, counts: Indices) -> Indices:
        """Return the mean size of the rows in each of these ranges of `order`."""
        return (self._totals[starts + counts] - self._totals[starts]) // np.maximum(counts, 1)


class Join(SecondSourceStep[models.Join, JoinIndex], KeyedStep[models.Join]):
    """Make a row for each match in a second source. A missing key, or empty text, matches nothing.

    It runs as a fitted step if that source is small, and otherwise as a keyed step.
    """

    effect = RowEffect.MORE
    shuffles = False

    def __init__(self, options: models.Join, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.stage = replace(self.stage, kind=StageKind.JOIN)
        reading = Stage(StageKind.JOINED_READ, f"{self.stage.name} source")
        self.read_plan = ReadPlan(options.source, (*at, "source"), spec.limits, stage=reading)
        self.source_reads = tuple(ColumnUse.column(name, *at, "key") for name in options.key.values())
        self.prefix = options.prefix

    def with_source(self, read_plan: ReadPlan, files: Sequence[InputFile]) -> Self:
        return changed(self, read_plan=read_plan, shuffles=expected_bytes(read_plan, files) > BROADCAST_BYTES)

    def bind(self, scope: Scope) -> None:
        for name in self.options.key:
            scope.read(name, "key")
        theirs = Header.of(self.read_plan).columns
        if not theirs:
            scope.join_unknown_columns()
            return
        added = self._added_names(theirs, scope.names)
        for name, own_name in added.items():
            scope.write(name, Origin.JOINED, info=theirs[own_name])
        for use in self.source_reads:
            use.check(theirs)
        if scope.is_complete and (clashing := [name for name in added if name in scope.names]):
            raise self._name_clash_error(clashing[0])

    def source_table(self, batch: Batch) -> Keyed:
        for name in self.options.key.values():
            valid = valid_of(key_column(batch.column(name)))
            batch = batch if valid is None else batch.filter(valid)
        hashes = hash_keys(0, (batch.columns[name] for name in self.options.key.values()))
        return _JOINED, keyed(batch.to_table(), hashes)

    def fit_source(self, table: pa.Table) -> JoinIndex:
        return JoinIndex(table)

    def apply(self, batch: Batch, fitted: JoinIndex, context: StepContext) -> Iterator[Batch]:
        return self._join(batch, hash_keys(0, self._keys(batch)), [fitted], context)

    def partition(self, batch: Batch, context: StepContext) -> Iterator[Keyed]:
        yield ROWS, keyed(context.counter.to_table(batch), hash_keys(0, self._keys(batch)))

    def merge(self, bucket: Bucket, context: StepContext) -> Iterator[Batch]:
        if not bucket.is_oversized(_JOINED):
            index = fit_source(context.planned, bucket.table(_JOINED))
            for table in bucket.tables(ROWS):
                yield from self._join(Batch.from_table(table), keys_of(table), [index], context)
            return
        # Each row has more matches than fit in memory. Taking one row at a time keeps its children together.
        for table in bucket.tables(ROWS):
            for row in range(len(table)):
                indexes = map(JoinIndex, bucket.tables(_JOINED))
                yield from self._join(Batch.from_table(table.slice(row, 1)), keys_of(table)[[row]], indexes, context)

    def _added_names(self, names: Iterable[str], taken: Container[str] = ()) -> dict[str, str]:
        """Map each added column to its name in the second source. A key column is left out if its name is `taken`."""
        keys = self.options.key.items()
        common = {theirs for ours, theirs in keys if ours == theirs or self.options.prefix + theirs in taken}
        if not self.options.prefix:  # Without a prefix, these columns keep describing the main source.
            common |= {FILE_COLUMN} | (self.read_plan.virtual_columns & {PATH_COLUMN, LINE_COLUMN})
        return {self.options.prefix + name: name for name in names if name not in common}

    def _keys(self, batch: Batch) -> list[pa.Array]:
        """Return the key columns. A float is rounded only where the second source has nothing finer to match it."""
        keys = []
        for ours, theirs in self.options.key.items():
            column = batch.column(ours)
            is_finer = column.type == pa.float64() and self.read_plan.seen.get(theirs) == pa.float32()
            keys.append(column.cast(pa.float32(), safe=False) if is_finer else column)
        return keys

    def _join(
        self, batch: Batch, hashes: Indices, indexes: Iterable[JoinIndex], context: StepContext
    ) -> Iterator[Batch]:
        """Yield the matches of a batch's rows in all the indexes. Unmatched rows are handled with the last index."""
        matched = np.zeros(len(batch), np.bool_)
        for index, following in pairwise(chain(indexes, [None])):
            assert index is not None
            self._check_columns(batch, index.batch)
            yield from self._join_index(batch, hashes, index, matched, following is None, context)

    def _join_index(
        self, batch: Batch, hashes: Indices, index: JoinIndex, matched: Mask, is_last: bool, context: StepContext
    ) -> Iterator[Batch]:
        """Yield the matches in one index, and set `matched` for their rows."""
        starts, counts = index.candidates(hashes)
        tries = np.maximum(counts, 1)  # A row without candidates gets one try, which counts it as unmatched.
        fan_out, keys = FanOut(batch, tries, context.keep), self._keys(batch)
        for rows, ranks in fan_out.pieces(index.mean_sizes(starts, counts)):
            matches = np.full(len(rows), -1)
            found = np.flatnonzero(ranks < counts[rows])
            matches[found] = index.order[starts[rows[found]] + ranks[found]]
            for ours, theirs in zip(keys, self.options.key.values(), strict=True):
                equal = equal_values(take(ours, rows[found]), take(index.batch.columns[theirs], matches[found]))
                matches[found[~equal]] = -1
                found = found[equal]
            first_matches = np.count_nonzero(np.diff(rows[found], prepend=-1).astype(np.bool_) & ~matched[rows[found]])
            matched[rows[found]] = True
            unmatched = (ranks == tries[rows] - 1) & ~matched[rows] & is_last
            context.count(Count.ADDED, len(found) - int(first_matches))
            context.count(Count.UNMATCHED, unmatched.sum())
            if self.options.how == "left":
                found = np.flatnonzero((matches >= 0) | unmatched)
            elif self.options.how == "inner":
                context.count(Count.FILTERED, unmatched.sum())
            else:
                self._reject_unmatched(batch, rows[unmatched], context)
            yield self._combine(batch, fan_out, rows[found], index.batch, matches[found], context)

    def _reject_unmatched(self, batch: Batch, rows: Indices, context: StepContext) -> None:
        def describe(row: int) -> str:
            key = ", ".join(f"{name} = {excerpt(batch.columns[name][row].as_py())}" for name in self.options.key)
            return f"{key} has no match; give the join `how: inner` to drop such rows, or `how: left` to keep them"

        context.reject_to_mask(batch, row_errors_at(rows, Reason.NO_MATCH, describe))

    def _combine(
        self, batch: Batch, fan_out: FanOut, rows: Indices, theirs: Batch, matches: Indices, context: StepContext
    ) -> Batch:
        """Put each of `rows` beside its match, or beside nulls where that is -1."""
        found = matches >= 0
        order, picks = np.zeros(len(rows), np.int64), number_array(matches, found)
        order[found] = theirs.position[matches[found]]
        columns = {
            name: theirs.columns[source].take(picks)
            for name, source in self._added_names(theirs.columns).items()
            if name not in batch.columns and (context.keep is None or name in context.keep)
        }
        return fan_out.children(rows, order).with_columns(columns)

    def _check_columns(self, batch: Batch, right: Batch) -> None:
        """Refuse keys whose types cannot be compared, and columns that both sides have."""
        for ours, theirs in self.options.key.items():
            kinds = batch.column(ours).type, right.column(theirs).type
            families = (is_exact_number, pa.types.is_floating, pa.types.is_timestamp)
            alike = kinds[0] == kinds[1] or any(all(map(family, kinds)) for family in families)
            if not alike and not any(map(pa.types.is_null, kinds)):
                raise SpecError(
                    f"the key {ours!r} is {describe_type(kinds[0])}, but {theirs!r} of the joined source is "
                    f"{describe_type(kinds[1])}; give both the same type under `types`",
                    (*self.at, "key"),
                )
        added = self._added_names(right.columns, batch.columns)
        if len(right) and (clashing := [name for name in added if name in batch.columns]):
            raise self._name_clash_error(clashing[0])

    def _name_clash_error(self, name: str) -> SpecError:
        return SpecError(f"both sides have a column {name!r}; set `prefix` to keep them apart", self.at)
