"""The options of the `resample` step."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from recordmill.schemas.base import FieldError, Model, Names, Share, Sql
from recordmill.schemas.steps.base import StepOptions


def _parse_shares(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key).lower() if isinstance(key, bool) else str(key): share for key, share in value.items()}
    if value != "equal":
        raise ValueError("give a share for each value, `equal`, or {temperature: T}")
    return value


class Temperature(Model):
    """Shares in proportion to each value's size to the power of 1 / temperature."""

    temperature: float = Field(gt=0)


class Resample(StepOptions):
    """Drop or repeat rows so that the values of a column have given shares."""

    by: str
    shares: Annotated[Literal["equal"] | Temperature | dict[str, Share], BeforeValidator(_parse_shares)] = Field(
        union_mode="left_to_right"
    )
    weight: Sql | None = None
    """How much each row counts. By default 1."""
    total: float | None = Field(None, gt=0, le=1e15)
    """The total weight of each split afterwards. By default the most that needs no repeated row."""
    splits: Names = Field(default_factory=lambda: ["train"], min_length=1)

    @field_validator("shares", mode="wrap")
    @classmethod
    def _explain_shares(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError("give a share from 0 to 1 for each value, `equal`, or {temperature: T}") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.shares, dict) and not math.isclose(total := sum(self.shares.values()), 1, abs_tol=1e-6):
            raise FieldError(f"the shares add up to {total:g}, not 1", "shares")
        return self
