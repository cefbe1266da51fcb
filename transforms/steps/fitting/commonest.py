"""The analysis behind `fill` with `commonest`."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import STRING, canonical, number_array
from recordmill.transforms.kernels.hashing import combine, hash_values
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.shuffle.runs import KEY, concat
from recordmill.transforms.steps.base.analysis import Observation, PartialTables
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.fitting.fit import Fit, PositionFit
from recordmill.transforms.steps.fitting.numbers import checked_positions
from recordmill.transforms.steps.items import Items, is_usable

_LARGE_BYTES = 8 << 20


class FitCommonest(Fit):
    """Find a column's commonest value by exact counts. A tie goes to the least value."""

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables | None:
        items = Items.of(batch.column(self.options.from_))
        values = to_countable(items.values)
        usable = is_usable(values)
        if not usable.any():
            return earlier
        positions = checked_positions(items) if self.elementwise else np.zeros(len(values), np.int64)
        if pa.types.is_floating(values.type):
            values = pc.add(values.cast(pa.float64()), 0.0)  # This turns -0.0 into 0.0.
        table = pa.table({"position": positions, "value": values, "count": np.ones(len(values), np.int64)})
        return (earlier or PartialTables(_sum_and_add_keys, _LARGE_BYTES)).add(_sum_counts(table.filter(usable)))

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        table = _sum_counts(concat([_sum_counts(table) for table in tables]))
        return _commonest_rows(table.append_column("total", table["count"]))

    def read_fits(self, reduced: Iterable[pa.Table]) -> list[PositionFit]:
        tables = list(reduced)
        rows = _commonest_rows(concat(tables)).to_pylist() if tables else []
        return [PositionFit(row["position"], row["total"], {"commonest": row["value"]}) for row in rows]


def to_countable(values: pa.Array) -> pa.Array:
    """Return the values in a type that `fitted.json` can hold, or raise `SpecError`."""
    kind = values.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if pa.types.is_decimal(kind):
        return values.cast(pa.float64())
    if not (is_number or kind == STRING or pa.types.is_null(kind)):
        raise SpecError(f"`commonest` takes text or numbers, but the column holds {describe_type(kind)}")
    return values


def _sum_and_add_keys(table: pa.Table) -> pa.Table:
    table = _sum_counts(table)
    keys = combine(table["position"].to_numpy(), hash_values(canonical(table["value"])))
    return table.append_column(KEY, number_array(keys))


def _sum_counts(table: pa.Table) -> pa.Table:
    summed = table.group_by(["position", "value"], use_threads=False).aggregate([("count", "sum")])
    return summed.rename_columns({"count_sum": "count"})


def _commonest_rows(table: pa.Table) -> pa.Table:
    """Return the row of each position's commonest value, with the `total` of all that position's rows."""
    table = table.sort_by([("position", "ascending"), ("count", "descending"), ("value", "ascending")])
    starts = run_offsets(table["position"].to_numpy())[:-1]
    totals = np.add.reduceat(table["total"].to_numpy(), starts)
    return table.take(starts).drop_columns("total").append_column("total", number_array(totals))
