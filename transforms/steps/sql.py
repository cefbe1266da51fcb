"""The `derive`, `filter` and `require` steps."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Mask, mask_of
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.steps.expression import Expression
from recordmill.transforms.steps.step import Context, Lineage, Step


class _SqlStep(Step):
    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.expression = Expression(options, at, spec)
        self.wants = [self.expression.want]
        self.vocabularies = self.expression.syntax.vocabularies

    def trace(self, columns: dict[str, Lineage]) -> None:
        self.expression.check(columns)
        copied = self.expression.copied(columns)
        columns.update(dict.fromkeys(self.writes, columns[copied] if copied else Lineage(derived=True)))

    def holds(self, batch: Batch, context: Context) -> tuple[Mask, list[Fault]]:
        values, faults = self.expression.evaluate(batch, context.vocabularies)
        if not (pa.types.is_boolean(values.type) or pa.types.is_null(values.type) or pa.types.is_integer(values.type)):
            raise SpecError(f"this gives {describe_type(values.type)}, not true or false; compare it with something")
        return mask_of(values.cast(pa.bool_())), faults


class Derive(_SqlStep):
    only_rejects = True

    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.writes = [str(at[3])]
        self.label += f" {at[3]}"

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        values, faults = self.expression.evaluate(batch, context.vocabularies)
        derived = batch.with_columns({self.writes[0]: values})
        yield derived.filter(context.counter.screen(self.label, batch, faults)) if faults else derived


class Filter(_SqlStep):
    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        keep, faults = self.holds(batch, context)
        yield context.counter.sift(self.label, batch, keep, faults)


class Require(_SqlStep):
    only_rejects = True

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        holds, faults = self.holds(batch, context)
        unmet = faults_at(np.flatnonzero(~holds), Reason.REQUIREMENT_FAILED, f"`{self.expression.text}` is not true")
        yield context.counter.reject(self.label, batch, [*faults, *unmet])
