"""An SQL expression, evaluated over a batch. A row on which it fails is a fault; its neighbours keep their values."""

from collections.abc import Mapping, Sized

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError, unknown
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import mask_of, number_array
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.duck import DuckError, connection, describe_error, query
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.steps.step import Lineage
from recordmill.transforms.steps.syntax import SEED, analyse

_EXPLAINED = 20
"""For this many failing rows of a batch, DuckDB is asked for the cause."""


class Expression:
    def __init__(self, text: str, at: Location, spec: Spec) -> None:
        self.text, self.seed = text.strip(), spec.seed
        self.syntax = analyse(self.text)
        self.want = ColumnUse(self.text, tuple(self.syntax.refs) if not self.syntax.problem else (), at, sql=True)
        for name in self.syntax.vocabularies:
            if name not in spec.vocabularies:
                raise SpecError(unknown("vocabulary", name, spec.vocabularies))

    def copied(self, columns: Mapping[str, object]) -> str | None:
        """The column that the expression is, if it is nothing more."""
        names = self.want.resolve(columns)
        plain = len(names) == 1 and self.text.casefold() in (names[0].casefold(), f'"{names[0].casefold()}"')
        return names[0] if plain and names[0] in columns else None

    def check(self, columns: Mapping[str, Lineage]) -> None:
        """Refuse to order text whose type was never declared: as text, 10 comes before 9."""
        if self.text in columns:
            return
        for name in ColumnUse("", tuple(self.syntax.ordered), (), sql=True).resolve(columns):
            refuse_untyped(name, columns)

    def evaluate(self, batch: Batch, vocabularies: Mapping[str, Sized]) -> tuple[pa.Array, list[Fault]]:
        if name := self.copied(batch.columns):
            return batch.columns[name], []
        if self.syntax.problem:
            raise SpecError(self.syntax.problem)
        columns = {name: batch.column(name) for name in self.want.resolve(batch.columns)}
        for name in columns:
            if twins := [other for other in columns if other != name and other.casefold() == name.casefold()]:
                raise SpecError(f"SQL cannot tell {name!r} from {twins[0]!r}; derive one under another name first")
        if self.syntax.seeded or not columns:
            columns[SEED] = number_array(np.full(len(batch), self.seed))
        if self.syntax.vocabularies:
            # Vocabulary names hold no quote: the spec refuses one.
            cases = " ".join(f"WHEN '{name}' THEN {len(vocabularies[name])}" for name in self.syntax.vocabularies)
            macro = f"CREATE OR REPLACE TEMP MACRO vocabulary_size(name) AS (CASE name {cases} END)::BIGINT"
            connection().execute(macro).fetchall()
        try:
            if not len(batch):
                # WHERE refuses aggregates and unnest, which would change the number of rows.
                query(f"SELECT 1 WHERE (\n{self.text}\n) IS NULL", columns)
            values = query(self.text, columns)
        except DuckError as error:
            if error.static or not len(batch):
                raise SpecError(_advise(describe_error(error))) from None
            return self._evaluate_failing(columns)
        if len(values) != len(batch):
            raise SpecError(_advise("aggregates"))
        return values, []

    def _evaluate_failing(self, columns: dict[str, pa.Array]) -> tuple[pa.Array, list[Fault]]:
        try:
            attempts = query(f"TRY({{'value': (\n{self.text}\n)}})", columns)
        except DuckError as error:
            raise SpecError(describe_error(error)) from None
        failed = np.flatnonzero(mask_of(attempts.is_null()))

        def describe(row: int) -> str:
            try:
                if failed.searchsorted(row) < _EXPLAINED:
                    query(self.text, {name: column[row : row + 1] for name, column in columns.items()})
            except DuckError as error:
                return f"`{self.text}` failed: {describe_error(error)}"
            return f"`{self.text}` failed on this row"

        return attempts.flatten()[0], faults_at(failed, Reason.EXPRESSION_FAILED, describe)


def refuse_untyped(name: str, columns: Mapping[str, Lineage]) -> None:
    if name in columns and columns[name].untyped:
        raise SpecError(
            f"{name!r} is text of undeclared type, so its order is unclear; declare it under the source's `types`, "
            f"as in `types: {{{name}: int64}}`, or as string for the order of text"
        )


def _advise(message: str) -> str:
    if "aggregate" in message.lower() or "unnest" in message.lower():
        return "aggregates and unnest are not allowed, since each row has one value; see `group` and `explode`"
    if "VARCHAR" in message:
        return f"{message} (a text column is a string unless the source's `types` says otherwise)"
    return message
