"""The `explode` step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Indices, is_list, items_of, parents_of
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.steps.step import Context, Lineage, Step


class Explode(Step):
    """A row per item. A row with an empty or missing list is filtered. Several lists go side by side."""

    fans_out = True

    def __init__(self, options: list[str], at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.wants = [ColumnUse.column(name, *at) for name in options]

    def trace(self, columns: dict[str, Lineage]) -> None:
        columns.update({name: replace(columns.get(name, Lineage()), exploded=True) for name in self.options})

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        batch = batch.with_columns({name: _as_lists(name, batch.column(name)) for name in self.options})
        lengths = np.array([_lengths(batch.columns[name]) for name in self.options])

        def describe(row: int) -> str:
            sizes = ", ".join(f"{name} has {count}" for name, count in zip(self.options, lengths[:, row], strict=True))
            return f"the lists to explode side by side differ in length: {sizes}"

        unequal = faults_at(np.flatnonzero((lengths != lengths[0]).any(axis=0)), Reason.WRONG_SHAPE, describe)
        batch = context.counter.sift(self.label, batch, lengths[0] > 0, unequal)
        others = replace(
            batch, columns={n: c for n, c in batch.select(self.keep).columns.items() if n not in self.options}
        )
        for cut in batch.cuts(others.row_sizes() * _lengths(batch.columns[self.options[0]])):
            exploded = {name: items_of(batch.columns[name][cut]) for name in self.options}
            offsets = exploded[self.options[0]][0]
            parents = parents_of(offsets)
            copies = others.take(cut).fan_out(parents, np.arange(len(parents)) - offsets[parents])
            yield copies.with_columns({name: items for name, (_, items) in exploded.items()})


def _as_lists(name: str, column: pa.Array) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{name!r} holds {describe_type(column.type)}, not lists; the source's `lists` cuts text cells")
    return column


def _lengths(lists: pa.Array) -> Indices:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
