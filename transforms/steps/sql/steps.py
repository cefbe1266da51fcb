"""The `derive`, `filter` and `require` steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError, error_location
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Stage
from recordmill.transforms.kernels.arrays import Mask, mask_of
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import Column, Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.fields import NO_PATHS, Paths
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import FusableStep, RowEffect, Step, changed
from recordmill.transforms.steps.sql.column_info import infer_info
from recordmill.transforms.steps.sql.expression import Evaluated, Expression, evaluate_together
from recordmill.transforms.steps.sql.fields import trace_expression


class _SqlStep(FusableStep[str]):
    """A step whose option is one SQL expression."""

    _fused: tuple[tuple[Stage, Expression], ...] = ()
    """The following steps whose values this step's query also computes."""

    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.expression = Expression(options, at, spec)
        syntax, use = self.expression.syntax, self.expression.use
        self.can_fuse = not (syntax.vocabularies or syntax.problem or use.text in use.refs)

    def bind(self, scope: Scope) -> None:
        expression, syntax = self.expression, self.expression.syntax
        columns = scope.read_use(expression.use, ReadAs.SHARED | ReadAs.IN_PART)
        for name in syntax.vocabularies:
            # `vocabulary_size` changes whenever a vocabulary grows, and `token_id` does not.
            scope.use_vocabulary(name, reports_misses=len(syntax.vocabularies) == len(syntax.tokens))
        if expression.copied_column([column.name for column in columns]):
            self._bind_result(scope, Origin.COPY, columns, columns[0].paths)
            return
        is_nested = any(map(scope.may_have_fields, columns))
        paths = trace_expression(expression.text, columns, scope.fields) if is_nested else NO_PATHS
        self._bind_result(scope, Origin.COMPUTED, columns, paths)
        expression.check(columns)

    def _bind_result(self, scope: Scope, origin: Origin, columns: Sequence[Column], paths: Paths) -> None:
        """Declare the column that gets the expression's value, if there is one."""

    def fuse(self, later: Sequence[FusableStep]) -> Self:
        others = takewhile(lambda step: isinstance(step, _SqlStep), later)
        return changed(self, _fused=tuple((step.stage, cast(_SqlStep, step).expression) for step in others))

    def _evaluate(self, batch: Batch, context: StepContext) -> Iterable[Evaluated]:
        """Evaluate the expression, unless an earlier step's query has done so for these very rows."""
        rows, values = context.bundle.states.pop(self.stage, (None, None))
        if rows is not batch.position:
            values = self._evaluate_fused(batch, context) if self._fused else None
        return self.expression.evaluate(batch, context.bundle.artifacts) if values is None else [(batch, values, [])]

    def _evaluate_fused(self, batch: Batch, context: StepContext) -> pa.Array | None:
        """Run the fused query. Return this step's values, and leave the later steps' values in their states.

        If the query fails, all values are None, and each step evaluates its own expression.
        """
        stages, expressions = zip(*self._fused, strict=True)
        values, *later = evaluate_together([self.expression, *expressions], batch) or [None] * (len(stages) + 1)
        context.bundle.states.update({stage: (batch.position, each) for stage, each in zip(stages, later, strict=True)})
        return values


class Derive(_SqlStep):
    """Add or replace one column."""

    def __init__(self, options: str, at: Location, spec: Spec, column: str | None = None) -> None:
        """`column` defaults to the expression's key in the spec."""
        super().__init__(options, at, spec)
        self.column = str(at[-1]) if column is None else column
        self.stage = replace(self.stage, name=f"{self.stage.name} {at[-1]}")

    @classmethod
    def from_spec(cls, options: Any, at: Location, spec: Spec) -> list[Step]:
        """Return a step for each column of a `derive`."""
        steps: list[Step] = []
        for name, sql in options.items():
            with error_location(*at, name):
                steps.append(cls(sql, (*at, name), spec))
        return steps

    def _bind_result(self, scope: Scope, origin: Origin, columns: Sequence[Column], paths: Paths) -> None:
        info = columns[0].info if origin is Origin.COPY else infer_info(self.expression.text, columns)
        scope.write(self.column, origin, *columns, info=info, paths=paths)

    def describe(self, reads: Sequence[ColumnUse]) -> str:
        seed = f" with the seed {self.expression.seed}" if self.expression.syntax.seeded else ""
        return f"{self.column} = {' '.join(self.expression.text.split())}{seed}"

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        for piece, values, row_errors in self._evaluate(batch, context):
            derived = piece.with_columns({self.column: values})
            if row_errors and not context.planned.is_provisional:
                derived = derived.filter(context.reject_to_mask(piece, row_errors))
            yield derived


class Filter(_SqlStep):
    """Keep the rows where the expression is true."""

    effect = RowEffect.FEWER

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        for piece, values, row_errors in self._evaluate(batch, context):
            yield context.filter(piece, _is_true(values), row_errors)


class Require(_SqlStep):
    """Reject the rows where the expression is not true."""

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        message = f"`{self.expression.text}` is not true"
        for piece, values, row_errors in self._evaluate(batch, context):
            unmet = row_errors_at(np.flatnonzero(~_is_true(values)), Reason.REQUIREMENT_FAILED, message)
            yield context.reject(piece, [*row_errors, *unmet])


def _is_true(values: pa.Array) -> Mask:
    values = unshare(values)
    if not (pa.types.is_boolean(values.type) or pa.types.is_null(values.type) or pa.types.is_integer(values.type)):
        raise SpecError(f"this gives {describe_type(values.type)}, not true or false; compare it with something")
    return mask_of(values.cast(pa.bool_()))
