"""The `explode` step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError
from recordmill.schemas.reasons import Reason
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, is_list, items_of, number_array, valid_of
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.rows.shared import is_shared, unshare
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowEffect, RowStep


class Explode(RowStep[list[str]]):
    """Make a row for each item of a list, or of several parallel lists. Empty and missing lists are filtered."""

    effect = RowEffect.MORE
    _parallel_hidden: tuple[str, ...] = ()
    """The hidden columns whose lists run parallel to the exploded ones, and so are exploded with them."""

    def bind(self, scope: Scope) -> None:
        lists = [scope.read(name, how=ReadAs.IN_PART) for name in self.options]
        for column in lists:
            info = replace(column.info, exploded=True, levels=column.info.levels[1:])
            scope.write(column.name, Origin.EXPLODED, column, info=info, paths=column.paths)
        outermost = {column.info.levels[0] for column in lists if column.info.levels}
        self._parallel_hidden = tuple(
            name for name, levels in scope.hidden.items() if levels and levels[0] in outermost
        )
        for name in self._parallel_hidden:
            scope.hidden[name] = scope.hidden[name][1:]

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        batch = self._check_rows(batch, context)
        counts = _lengths(batch.columns[self.options[0]])
        context.count(Count.ADDED, (counts - 1).sum())
        items = {name: items_of(batch.columns[name])[1] for name in self.options}
        hidden_items = {
            name: _hidden_items(unshare(column), counts)
            for name, column in batch.hidden.items()
            if name in self._parallel_hidden and is_list((column.dictionary if is_shared(column) else column).type)
        }
        inherited = batch.select(context.keep).columns.keys() - items.keys()
        fan_out, start = FanOut(batch, counts, inherited), 0
        for parents, order in fan_out.pieces():
            piece = slice(start, start + len(parents))
            children = fan_out.children(parents, order).with_columns({name: c[piece] for name, c in items.items()})
            yield children.with_hidden({name: column[piece] for name, column in hidden_items.items()})
            start = piece.stop

    def _check_rows(self, batch: Batch, context: StepContext) -> Batch:
        """Filter the rows whose lists are empty, and reject those whose lists differ in length."""
        batch = batch.with_columns({name: _as_lists(name, batch.column(name)) for name in self.options})
        lengths = np.array([_lengths(batch.columns[name]) for name in self.options])

        def describe(row: int) -> str:
            sizes = ", ".join(f"{name} has {count}" for name, count in zip(self.options, lengths[:, row], strict=True))
            return f"the lists to explode side by side differ in length: {sizes}"

        unequal = row_errors_at(np.flatnonzero((lengths != lengths[0]).any(axis=0)), Reason.WRONG_SHAPE, describe)
        return context.filter(batch, lengths[0] > 0, unequal)


def _hidden_items(column: pa.Array, counts: Indices) -> pa.Array:
    """Return an item for each child row. It is null where `thin_hidden_column` has dropped the parent's list."""
    items = items_of(column)[1]
    if (valid := valid_of(column)) is None:
        return items
    has_item = np.repeat(valid, counts)
    return items.take(number_array(np.maximum(np.cumsum(has_item) - 1, 0), has_item))


def _as_lists(name: str, column: pa.Array) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{name!r} holds {describe_type(column.type)}, not lists; the source's `lists` cuts text cells")
    return column


def _lengths(lists: pa.Array) -> Indices:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
