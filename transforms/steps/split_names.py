"""The column `_split` holds the name of each row's split. It is made just before each step that reads it."""

from collections.abc import Iterator

import pyarrow as pa

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.kernels.arrays import STRING, take
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.base.step import Context, Step

SPLIT_COLUMN = "_split"


class NameSplits(Step):
    writes = (SPLIT_COLUMN,)
    needs_splits = True

    def __init__(self, reader: Step | None, spec: Spec) -> None:
        """`reader` is the step that reads the column, or None for the features."""
        self.options, self.at = None, reader.at if reader else ("features",)
        self.stage = Stage(StageKind.STEP, f"{SPLIT_COLUMN} for {reader.stage.name if reader else 'the features'}")
        self._names = spec.split_names

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        yield batch.with_columns({SPLIT_COLUMN: take(pa.array(self._names, STRING), batch.split)})
