"""These are the `derive`, `filter` and `require` steps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.kernels.arrays import Mask, mask_of
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.steps.base.column import KnownColumns
from recordmill.transforms.steps.base.fields import FieldTrace
from recordmill.transforms.steps.base.step import Context, RowEffect, Step
from recordmill.transforms.steps.sql.expression import Evaluated, Expression, evaluate_together
from recordmill.transforms.steps.sql.fields import trace_expression
from recordmill.transforms.steps.sql.ids import with_kept_ids
from recordmill.transforms.steps.sql.loss import derived_lineage
from recordmill.transforms.steps.vocabularies import analysis_name


class _SqlStep(Step):
    takes_shared = works_with_neighbours = True
    _neighbours: tuple[tuple[Stage, Expression], ...] = ()
    """The following steps that this one's query also serves."""

    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.expression = Expression(options, at, spec)
        self.reads = (self.expression.use,)
        syntax = self.expression.syntax
        self.artifacts = tuple(map(analysis_name, syntax.vocabularies))
        self.reports_misses = len(syntax.vocabularies) == len(syntax.tokens)  # It asks for no vocabulary's size.

    def traced(self, columns: KnownColumns) -> Self:
        self.expression.check(columns)
        if copied := self.expression.copied(columns):
            columns.update(dict.fromkeys(self.writes, columns[copied]))
        elif self.writes:
            reads = {name: columns[name] for name in self.expression.use.resolve(columns) if name in columns}
            text = self.expression.text
            columns.update(dict.fromkeys(self.writes, with_kept_ids(derived_lineage(text, reads), text, reads)))
        return self

    def trace_fields(self, trace: FieldTrace) -> None:
        trace.write(self.writes, trace_expression(self.expression.use, trace))

    def followed_by(self, later: Sequence[Step]) -> Self:
        """Take in the SQL steps that follow, until one reads what an earlier one writes, or drops rows."""
        run: list[_SqlStep] = [self]
        written: set[str] = set()
        for step in later:
            written.update(name.casefold() for name in run[-1].writes)
            if not (run[-1].writes and self._can_share and isinstance(step, _SqlStep) and step._can_share):
                break
            if any(name.casefold() in written for name in step.expression.use.names):
                break
            run.append(step)
        return self.replaced(_neighbours=tuple((step.stage, step.expression) for step in run[1:]))

    @property
    def _can_share(self) -> bool:
        is_name = self.expression.text in self.expression.use.refs
        return not (self.artifacts or self.expression.syntax.problem or is_name)

    def _evaluate(self, batch: Batch, context: Context) -> Iterable[Evaluated]:
        """Evaluate the expression, unless an earlier step's query has done so for these very rows."""
        rows, values = context.state.pop(self.stage, (None, None))
        if rows is not batch.position and self._neighbours:
            stages, expressions = zip(*self._neighbours, strict=True)
            # If the shared query fails, None tells each of its steps not to try again.
            values, *others = evaluate_together([self.expression, *expressions], batch) or [None] * (len(stages) + 1)
            context.state.update({stage: (batch.position, each) for stage, each in zip(stages, others, strict=True)})
        elif rows is not batch.position:
            values = None
        return self.expression.evaluate(batch, context.artifacts) if values is None else [(batch, values, [])]


class Derive(_SqlStep):
    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.writes = (str(at[-1]),)
        self.stage = replace(self.stage, name=f"{self.stage.name} {at[-1]}")

    def copies(self, known: Collection[str]) -> str | None:
        return self.expression.copied(known)

    def describe(self) -> str:
        seed = f" with the seed {self.expression.seed}" if self.expression.syntax.seeded else ""
        return f"{self.writes[0]} = {' '.join(self.expression.text.split())}{seed}"

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        for piece, values, faults in self._evaluate(batch, context):
            derived = piece.with_columns({self.writes[0]: values})
            if faults and not self.is_provisional:
                derived = derived.filter(context.counter.screen(self.stage, piece, faults))
            yield derived


class Filter(_SqlStep):
    effect = RowEffect.FEWER

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        for piece, values, faults in self._evaluate(batch, context):
            yield context.counter.sift(self.stage, piece, _is_true(values), faults)


class Require(_SqlStep):
    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        message = f"`{self.expression.text}` is not true"
        for piece, values, faults in self._evaluate(batch, context):
            unmet = faults_at(np.flatnonzero(~_is_true(values)), Reason.REQUIREMENT_FAILED, message)
            yield context.counter.reject(self.stage, piece, [*faults, *unmet])


def _is_true(values: pa.Array) -> Mask:
    values = unshare(values)
    if not (pa.types.is_boolean(values.type) or pa.types.is_null(values.type) or pa.types.is_integer(values.type)):
        raise SpecError(f"this gives {describe_type(values.type)}, not true or false; compare it with something")
    return mask_of(values.cast(pa.bool_()))
