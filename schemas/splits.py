"""The `splits` section."""

import math
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from recordmill.schemas.base import Columns, FieldError, Model, Name, Share, as_list


class Splits(Model):
    """Divide the rows by a seeded hash of a key, or by a column."""

    fractions: dict[Name, Share] | None = Field(None, min_length=1)
    key: Columns | None = Field(None, min_length=1)
    """Rows with the same key go to the same split. By default that of `group`, the tokenized text, or the row."""
    stratify: str | None = None
    """Divide the keys of each value of this column by the fractions."""
    column: str | None = None
    """The column that names each row's split."""
    names: list[Name] | None = Field(None, min_length=1)
    """The values that `column` may take."""
    fit_on: Literal["all"] | list[Name] | None = None
    """The splits that fitted steps and vocabularies are computed from. By default `train`, or else the first."""

    @field_validator("fit_on", mode="wrap")
    @classmethod
    def _explain_fit_on(cls, value: Any, validate: Any) -> Any:
        message = "give `all`, or a list of splits such as [train, validation]"
        if value == []:
            raise ValueError(message)
        try:
            return validate(value if value in (None, "all") else as_list(value))
        except ValueError:
            raise ValueError(message) from None

    @property
    def divides_rows(self) -> bool:
        """Whether the section assigns rows to splits. If a source's `path` names the splits, it has only `fit_on`."""
        return any(each is not None for each in (self.fractions, self.key, self.stratify, self.column, self.names))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fit_on is not None and not self.divides_rows:
            return self
        if self.fractions is not None and self.column is None and self.names is None:
            if not math.isclose(total := sum(self.fractions.values()), 1, abs_tol=1e-6):
                raise FieldError(f"the fractions add up to {total:g}, not 1", "fractions")
        elif self.fractions is not None or self.key is not None or self.column is None or self.names is None:
            raise ValueError("give either `fractions` with an optional `key`, or `column` with `names`")
        elif self.stratify is not None:
            raise FieldError("`stratify` goes with `fractions`", "stratify")
        elif len(set(self.names)) < len(self.names):
            raise FieldError("a split is named twice", "names")
        return self
