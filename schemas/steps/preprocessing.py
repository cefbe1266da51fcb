"""The options of the `fill`, `scale`, `bucketize` and `hash` steps."""

import math
from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from recordmill.schemas.base import FieldError
from recordmill.schemas.steps.base import StepOptions

MAX_BUCKETS = 100_000


class ColumnOptions(StepOptions):
    """A step that turns one column into another."""

    from_: str = Field(alias="from")
    to: str | None = None
    """The output column. By default the input column is replaced."""

    @property
    def target(self) -> str:
        return self.from_ if self.to is None else self.to


class FittedOptions(ColumnOptions):
    """A step that is fitted on the training split."""

    elementwise: bool = False
    """Fit each position of a list separately, instead of all its items together."""
    only_null_is_missing: SkipJsonSchema[bool] = Field(False, exclude=True)
    """Set for serving a version from before 0.3.0, where `fill` kept empty text and `bucketize` put NaN last."""


class Fill(FittedOptions):
    """Replace missing values, NaN and empty text."""

    with_: Literal["mean", "median", "commonest"] = Field(alias="with")


class Scale(FittedOptions):
    """Scale numbers by their mean and deviation, or by their range."""

    how: Literal["z_score", "range"]


class Bucketize(FittedOptions):
    """Turn numbers into the indices of their buckets."""

    buckets: int | None = Field(None, ge=2, le=MAX_BUCKETS)
    """The number of buckets, which get about equal counts."""
    boundaries: list[float] | None = Field(None, min_length=1)
    """Fixed boundaries instead of fitted ones: the lowest value of each bucket but the first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.buckets is None) == (self.boundaries is None):
            raise ValueError("give one of `buckets` and `boundaries`")
        if not all(low < high for low, high in pairwise([-math.inf, *(self.boundaries or ()), math.inf])):
            raise FieldError("the boundaries must be finite and rising", "boundaries")
        return self


class Hash(ColumnOptions):
    """Turn text or integers into ids, as `tf.strings.to_hash_bucket_fast` does."""

    buckets: int = Field(ge=1, lt=2**63)
