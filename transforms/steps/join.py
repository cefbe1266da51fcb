"""This is the `join` step. A small source goes to every worker, and a large one meets the rows in the exchange."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps
from recordmill.schemas.errors import Location, SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.kernels.arrays import Indices, Mask, number_array, take, valid_of
from recordmill.transforms.kernels.hashing import hash_keys
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import concat, keys_of
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.places import LINE_COLUMN, PATH_COLUMN
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.sources.tasks import expected_bytes
from recordmill.transforms.steps.base.column import KnownColumns
from recordmill.transforms.steps.base.keys import ROWS, equal_values, is_exact_number, key_column, keyed
from recordmill.transforms.steps.base.step import Branch, Context, RowEffect, SecondSource, Step
from recordmill.transforms.steps.join_index import JoinIndex

_JOINED = "joined"
"""The side of the exchange on which the second source travels."""
BROADCAST_BYTES = 24 << 20


class Join(Step):
    """Gives a row for each match in a second source. A missing key, or empty text, matches nothing."""

    effect = RowEffect.MORE
    adds = None
    needs_split_key = True
    second_source: SecondSource
    branch: Branch

    def __init__(self, options: steps.Join, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.stage = replace(self.stage, kind=StageKind.JOIN)
        self.reads = tuple(ColumnUse.column(name, *at, "key") for name in options.key)
        reading = Stage(StageKind.JOINED_READ, f"{self.stage.name} source")
        self.second_source = SecondSource(
            ReadPlan(options.source, (*at, "source"), spec.limits, stage=reading),
            tuple(ColumnUse.column(name, *at, "key") for name in options.key.values()),
            options.prefix,
        )

    def with_branch(self, branch: Branch) -> Self:
        size = expected_bytes(branch.read_plan, branch.files)
        adds = (
            tuple(self.replaced(branch=branch)._added_names(branch.read_plan.seen)) if branch.read_plan.seen else None
        )
        return self.replaced(branch=branch, adds=adds, exchanges=size > BROADCAST_BYTES)

    def keeping(self, live: Container[str] | None, *, checks: bool) -> Self:
        read_plan, needed = self.branch.read_plan, None
        if live is not None:
            needed = {theirs for theirs in read_plan.seen if self.options.prefix + theirs in live}
            needed.update(self.options.key.values())
        read_plan = replace(read_plan, opaque=live is None).producing(needed, checks=checks)
        return self.replaced(keep=live, branch=replace(self.branch, read_plan=read_plan))

    def traced(self, columns: KnownColumns) -> Self:
        theirs = KnownColumns(self.branch.read_plan)
        if theirs.complete:
            for use in self.second_source.reads:
                use.check(theirs)
            for name, source in self._added_names(theirs, columns).items():
                if name in columns and columns.complete:
                    raise self._clash(name)
                columns[name] = theirs[source]
        columns.complete &= theirs.complete
        return self

    def send_branch(self, batch: Batch) -> tuple[str, pa.Table]:
        for name in self.options.key.values():
            valid = valid_of(key_column(batch.column(name)))
            batch = batch if valid is None else batch.filter(valid)
        hashes = hash_keys(0, (batch.columns[name] for name in self.options.key.values()))
        return _JOINED, keyed(batch.to_table(), hashes)

    def gather(self, tables: Iterable[pa.Table]) -> JoinIndex:
        """Return the index of the tables. Without any, its columns are those that the plan saw."""
        if tables := list(tables):
            return JoinIndex(concat(tables))
        read_plan = self.branch.read_plan
        nothing = Batch.empty(read_plan.seen or dict.fromkeys(read_plan.names)).select(read_plan.columns)
        return JoinIndex(self.send_branch(nothing)[1])

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        return self._join(batch, hash_keys(0, self._keys(batch)), [context.state[self.stage]], context)

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        yield ROWS, keyed(context.counter.to_table(batch), hash_keys(0, self._keys(batch)))

    def merge(self, bucket: Bucket, context: Context) -> Iterator[Batch]:
        if not bucket.is_oversized(_JOINED):
            index = self.gather(bucket.tables(_JOINED))
            for table in bucket.tables(ROWS):
                yield from self._join(Batch.from_table(table), keys_of(table), [index], context)
            return
        # Each row has more matches than fit in memory. Taking one row at a time keeps its children together.
        for table in bucket.tables(ROWS):
            for row in range(len(table)):
                indexes = map(JoinIndex, bucket.tables(_JOINED))
                yield from self._join(Batch.from_table(table.slice(row, 1)), keys_of(table)[[row]], indexes, context)

    def _added_names(self, names: Iterable[str], taken: Container[str] = ()) -> dict[str, str]:
        """Map each added column to its name in the second source. That source's key yields to a `taken` name."""
        keys = self.options.key.items()
        common = {theirs for ours, theirs in keys if ours == theirs or self.options.prefix + theirs in taken}
        if not self.options.prefix:  # These then tell of the main source.
            common |= {FILE_COLUMN} | (self.branch.read_plan.from_places & {PATH_COLUMN, LINE_COLUMN})
        return {self.options.prefix + name: name for name in names if name not in common}

    def _keys(self, batch: Batch) -> list[pa.Array]:
        """Return the key columns. A float is rounded only where the second source has nothing finer to match it."""
        keys = []
        for ours, theirs in self.options.key.items():
            column = batch.column(ours)
            is_finer = column.type == pa.float64() and self.branch.read_plan.seen.get(theirs) == pa.float32()
            keys.append(column.cast(pa.float32(), safe=False) if is_finer else column)
        return keys

    def _join(self, batch: Batch, hashes: Indices, indexes: Iterable[JoinIndex], context: Context) -> Iterator[Batch]:
        """Yield the matches of a batch's rows in all the indexes, and then deal with those that have none."""
        matched = np.zeros(len(batch), np.bool_)
        for index, following in pairwise(chain(indexes, [None])):
            assert index is not None
            self._check(batch, index.batch)
            yield from self._join_index(batch, hashes, index, matched, following is None, context)

    def _join_index(
        self, batch: Batch, hashes: Indices, index: JoinIndex, matched: Mask, is_last: bool, context: Context
    ) -> Iterator[Batch]:
        starts, counts = index.candidates(hashes)
        tries = np.maximum(counts, 1)  # A row without a candidate still needs a turn.
        fan_out, keys = FanOut(batch, tries, self.keep), self._keys(batch)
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
            context.counter.count(self.stage, Count.ADDED, len(found) - int(first_matches))
            context.counter.count(self.stage, Count.UNMATCHED, unmatched.sum())
            if self.options.how == "left":
                found = np.flatnonzero((matches >= 0) | unmatched)
            elif self.options.how == "inner":
                context.counter.count(self.stage, Count.FILTERED, unmatched.sum())
            else:
                self._reject(batch, rows[unmatched], context)
            yield self._combine(batch, fan_out, rows[found], index.batch, matches[found])

    def _reject(self, batch: Batch, rows: Indices, context: Context) -> None:
        def describe(row: int) -> str:
            key = ", ".join(f"{name} = {excerpt(batch.columns[name][row].as_py())}" for name in self.options.key)
            return f"{key} has no match; give the join `how: inner` to drop such rows, or `how: left` to keep them"

        context.counter.screen(self.stage, batch, faults_at(rows, Reason.NO_MATCH, describe))

    def _combine(self, batch: Batch, fan_out: FanOut, rows: Indices, theirs: Batch, matches: Indices) -> Batch:
        """Put each of `rows` beside its match, or beside nulls where that is -1."""
        found = matches >= 0
        order, picks = np.zeros(len(rows), np.int64), number_array(matches, found)
        order[found] = theirs.position[matches[found]]
        columns = {
            name: theirs.columns[source].take(picks)
            for name, source in self._added_names(theirs.columns).items()
            if name not in batch.columns and (self.keep is None or name in self.keep)
        }
        return fan_out.children(rows, order).with_columns(columns)

    def _check(self, batch: Batch, right: Batch) -> None:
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
            raise self._clash(clashing[0])

    def _clash(self, name: str) -> SpecError:
        return SpecError(f"both sides have a column {name!r}; set `prefix` to keep them apart", self.at)
