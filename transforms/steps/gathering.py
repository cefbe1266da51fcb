"""`group` and `window` both put the rows of each key in order, and turn their other columns into lists."""

from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Indices, is_text, number_array
from recordmill.transforms.kernels.sorting import sort_keys
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.rows.notes import SOURCE_ROWS
from recordmill.transforms.shuffle.runs import keys_of
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import KnownColumns
from recordmill.transforms.steps.base.keys import find_groups, key_columns, missing_keys
from recordmill.transforms.steps.base.step import Context, RowEffect, Step
from recordmill.transforms.steps.sql.expression import refuse_untyped


class GatheringStep(Step):
    """Its options have `by` and `order_by`."""

    effect = RowEffect.MERGED
    exchanges = True

    def __init__(self, options: Any, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = tuple(
            ColumnUse.column(name, *at, option) for option in ("by", "order_by") for name in getattr(options, option)
        )
        self.key = tuple(options.by)
        features = spec.all_features.items()
        self.numbers = {spec.column_of(name) for name, f in features if f.value_type not in ("string", "bytes")}

    def traced(self, columns: KnownColumns) -> Self:
        for name in self.options.order_by:
            refuse_untyped(name, columns)
        for name in columns.keys() - set(self.key):
            columns[name] = replace(columns[name], levels=(self.at, *columns[name].levels))
        notes = {SOURCE_ROWS: (), **columns.note_levels}
        columns.note_levels = {note: (self.at, *levels) for note, levels in notes.items()}
        return self

    def depths_before(self, depths: dict[str, int]) -> dict[str, int]:
        return {name: max(depth - (name not in self.key), 0) for name, depth in depths.items()}

    def with_keys(self, batch: Batch, context: Context) -> Batch:
        """Reject the rows whose whole key is missing, since nothing says that they belong together."""
        rows = missing_keys(key_columns(batch, self.key))
        message = f"the key {', '.join(self.key)} is missing; to drop such rows, put a `filter` before this step"
        return context.counter.reject(self.stage, batch, faults_at(rows, Reason.MISSING_VALUE, message))

    def in_order(self, table: pa.Table, hashes: Indices | None = None) -> tuple[Batch, Indices, Indices]:
        """Return a table's rows, an order that puts each key's together and in sequence, and the keys' offsets."""
        batch = Batch.from_table(table)
        if nested := [name for name in self.options.order_by if pa.types.is_nested(batch.column(name).type)]:
            raise SpecError(f"cannot order by {nested[0]!r}, which holds more than one value", (*self.at, "order_by"))
        for name in self.numbers.intersection(self.options.order_by):
            if is_text(batch.columns[name].type):
                raise SpecError(f"{name!r} is still text here, so 10 would come before 9; cast it to a number first")
        order_by = [key for name in self.options.order_by for key in sort_keys(batch.columns[name])]
        keys = [number_array(batch.split), *key_columns(batch, self.key)]
        return batch, *find_groups(batch, keys_of(table) if hashes is None else hashes, keys, order_by)
