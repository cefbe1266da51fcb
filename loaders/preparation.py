"""Replay of the steps that prepared a feature's text before it was tokenized, for `Tokenizer.encode`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas.manifest import IdSource
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import READ, Stage
from recordmill.transforms.kernels.arrays import STRING, Indices, canonical, is_list, number_array
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.serving.rows import VIRTUAL_COLUMNS, InputColumn, read_rows
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import Context, PlannedStep
from recordmill.transforms.steps.base.running import apply_steps
from recordmill.transforms.steps.base.step import Step
from recordmill.transforms.steps.base.versions import Header

_REPEATED = ("derive", "fill")


class NotRepeatable(Exception):
    """A single value is not enough to compute the feature's ids. The message says why."""


class Preparation:
    """Turns values of one source column, or two for a pair, into the input of `tokenize` or `lookup`.

    The constructor raises `NotRepeatable` if that takes other columns, or steps other than `derive` and `fill`.
    """

    def __init__(self, recipe: StoredRecipe, ids: IdSource) -> None:
        self._outputs = [name for name in (ids.column, ids.second_column) if name is not None]
        header = Header.of_names([*recipe.types, *recipe.spec.main_source.types])
        graph = ColumnGraph(_steps_before(recipe, ids), header)
        columns = [graph.column(name) for name in self._outputs]
        inputs = [graph.lineage([column]).inputs for column in columns]
        self._inputs = [name for names in inputs for name in names]
        if any(len(names) != 1 for names in inputs) or len(set(self._inputs) - {*VIRTUAL_COLUMNS}) < len(inputs):
            raise NotRepeatable(f"its text is made from {', '.join(sorted(set(self._inputs))) or 'no column'}")
        nodes = graph.lineage(columns).nodes
        blocking = [node.index for node in nodes if node.kind not in _REPEATED]
        blocking += [column.index for column in graph.ancestors(columns) if column.origin is Origin.GROUPED]
        if blocking:
            raise NotRepeatable(f"its text passes through {graph.nodes[min(blocking)].name}")
        self._steps = [PlannedStep.of(node) for node in nodes]
        self._artifacts = {name: recipe.artifact(name) for step in self._steps for name in step.artifacts}
        self._columns = [InputColumn(recipe, name, self._inputs) for name in self._inputs]
        self.takes_lists = is_list(recipe.types.get(self._inputs[0], pa.null()))
        is_typed = recipe.types.get(self._inputs[0], STRING) != STRING
        self.converts = not self.takes_lists and (is_typed or bool(recipe.spec.main_source.missing))
        """Whether reading alone may change a value, as when `007` becomes the number 7."""

    def apply(self, values: Sequence[pa.Array]) -> tuple[list[pa.Array], list[RowError]]:
        """Return the prepared columns and the row errors. A row that the build would have rejected is null."""
        counter = _ErrorCollector()
        rows, row_errors = read_rows(self._columns, pa.table(list(values), self._inputs))
        context = Context(counter, self._artifacts, has_statistics=False)
        batches = list(apply_steps(self._steps, [counter.reject(READ, rows, row_errors)], context))
        if not (batches := [batch for batch in batches if len(batch)]):
            return [pa.nulls(len(rows)) for _ in self._outputs], counter.row_errors
        positions, order = np.concatenate([batch.position for batch in batches]), np.full(len(rows), -1)
        order[positions] = np.arange(len(positions))
        tables = [pa.table({name: batch.column(name) for name in self._outputs}) for batch in batches]
        table = pa.concat_tables(tables, promote_options="permissive").take(number_array(order, order >= 0))
        return [canonical(table[name]) for name in self._outputs], counter.row_errors


def _steps_before(recipe: StoredRecipe, ids: IdSource) -> Sequence[Step]:
    """Return the steps before the `tokenize` or `lookup` step that made the ids."""
    if recipe.spec.sources:
        raise NotRepeatable("each source may prepare its text in its own way")
    makers = [
        index
        for index, step in enumerate(recipe.steps)
        if step.at[2:3] == (ids.step,) and (step.options.inputs[0], step.options.to) == (ids.column, ids.to)
    ]
    if len(makers) != 1:
        raise NotRepeatable(f"several steps make {ids.to!r}")
    return recipe.steps[: makers[0]]


class _ErrorCollector(RowCounter):
    """A counter that keeps the errors of rejected rows, indexed by their positions in the input."""

    def __init__(self) -> None:
        super().__init__()
        self.row_errors: list[RowError] = []

    def reject_rows(self, stage: Stage, batch: Batch, rows: Indices, row_error: RowError) -> None:
        self.row_errors.append(RowError(rows, row_error.reason, row_error.describe).for_rows(batch.position))
