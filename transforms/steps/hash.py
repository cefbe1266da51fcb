"""The `hash` step."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import STRING, is_text, number_array, valid_of
from recordmill.transforms.kernels.farmhash import hash_buckets
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import ColumnInfo, Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowStep
from recordmill.transforms.steps.fitting.fit import describe_options
from recordmill.transforms.steps.items import Items


class Hash(RowStep[models.Hash]):
    """Replace each text by its hash bucket. An integer hashes as its decimal digits."""

    def bind(self, scope: Scope) -> None:
        column = scope.read(self.options.from_, "from", how=ReadAs.TEXT)
        info = ColumnInfo(levels=column.info.levels)
        scope.write(self.options.target, Origin.COMPUTED, column, info=info, itemwise=True)

    def describe(self, reads: Sequence[ColumnUse]) -> str:
        return describe_options(self.at, self.options)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        items = Items.of(batch.column(self.options.from_))
        kind = items.values.type
        if not (is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind)):
            raise SpecError(f"`hash` takes text or integers, but the column holds {describe_type(kind)}; cast it first")
        texts = items.values if is_text(kind) else items.values.cast(STRING)
        buckets = number_array(hash_buckets(texts, self.options.buckets), valid_of(texts))
        yield batch.with_columns({self.options.target: items.nested(buckets)})
