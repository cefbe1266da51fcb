"""What `group` and `window` share: both sort the rows of each key, and turn the other columns into lists."""

from collections.abc import Mapping
from typing import TypeVar

import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Indices, is_text, list_array, number_array, take
from recordmill.transforms.kernels.sorting import sort_keys
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.shuffle.runs import keys_of
from recordmill.transforms.steps.base.column import refuse_untyped
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import find_groups, key_columns, missing_keys
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import KeyedStep, RowEffect

Options = TypeVar("Options", bound=models.Group | models.Window)


class GroupingStep(KeyedStep[Options]):
    """The base of `group` and `window`."""

    effect = RowEffect.MERGED

    def __init__(self, options: Options, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.key = tuple(options.by)
        features = spec.all_features.items()
        self._numeric_columns = {
            spec.column_of(name) for name, feature in features if feature.value_type not in ("string", "bytes")
        }

    def bind(self, scope: Scope) -> None:
        for name in self.options.by:
            scope.read(name, "by", how=ReadAs.KEY)
        for column in [scope.read(name, "order_by") for name in self.options.order_by]:
            refuse_untyped(column)

    def reject_missing_keys(self, batch: Batch, context: StepContext) -> Batch:
        """Reject the rows whose whole key is missing, since nothing says that they belong together."""
        rows = missing_keys(key_columns(batch, self.key))
        message = f"the key {', '.join(self.key)} is missing; to drop such rows, put a `filter` before this step"
        return context.reject(batch, row_errors_at(rows, Reason.MISSING_VALUE, message))

    def sort_rows(self, table: pa.Table, hashes: Indices | None = None) -> tuple[Batch, Indices, Indices]:
        """Return a table's rows, the order that sorts them by key and then `order_by`, and each key's offset in it."""
        batch = Batch.from_table(table)
        if nested := [name for name in self.options.order_by if pa.types.is_nested(batch.column(name).type)]:
            raise SpecError(f"cannot order by {nested[0]!r}, which holds more than one value", (*self.at, "order_by"))
        for name in self._numeric_columns.intersection(self.options.order_by):
            if is_text(batch.columns[name].type):
                raise SpecError(f"{name!r} is still text here, so 10 would come before 9; cast it to a number first")
        order_by = [key for name in self.options.order_by for key in sort_keys(batch.columns[name])]
        keys = [number_array(batch.split), *key_columns(batch, self.key)]
        return batch, *find_groups(batch, keys_of(table) if hashes is None else hashes, keys, order_by)


def gather_lists(columns: Mapping[str, pa.Array], rows: Indices, offsets: Indices) -> dict[str, pa.Array]:
    """Take `rows` from each column, and cut them into lists at `offsets`."""
    return {name: list_array(offsets, take(column, rows)) for name, column in columns.items()}
