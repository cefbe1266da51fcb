"""The `features` and `feature_lists` sections."""

import math
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from recordmill.schemas.base import FieldError, Model

FeatureType = Literal["int64", "float32", "string", "bytes"]
RawType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"
]
Fill = bool | int | float | str
_LARGEST_FLOAT = {"float16": 65504.0, "float32": 3.4028235e38, "float64": sys.float_info.max}


def _check_scalar(fill: Any) -> Any:
    if not isinstance(fill, Fill | None):
        raise ValueError("give one number, or text in quotes")
    return fill


class Packing(Model):
    """How numbers are stored in one byte string."""

    raw: RawType | None = None
    """Little-endian numbers of this NumPy type."""
    quantize: tuple[float, float] | None = None
    """One byte per number, spread over this range."""

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        if self.raw and self.quantize:
            raise FieldError("choose one of `raw` and `quantize`", "quantize")
        if self.quantize and not -math.inf < self.quantize[0] < self.quantize[1] < math.inf:
            raise FieldError("give a finite range with its lower end first, such as [-2, 2]", "quantize")
        return self

    @property
    def packed(self) -> bool:
        return bool(self.raw or self.quantize)


class Feature(Packing):
    """One feature or feature list of a record."""

    model_config = ConfigDict(json_schema_extra={"required": []})

    type: FeatureType
    """Required, unless `raw` or `quantize` is set."""
    shape: list[Annotated[int, Field(ge=-1)]] = Field(default_factory=list)
    """The shape of the value or, in a feature list, of one step. A first dimension of -1 has any length."""
    from_: str | None = Field(None, alias="from")
    """The column. By default the feature's name."""
    optional: bool = False
    """Leave the feature out where its value is missing."""
    default: Any = None
    """The value that replaces a missing value or NaN."""
    finite: bool = True
    """With `false`, NaN and infinities are stored as they are."""
    fill: Annotated[Fill | None, BeforeValidator(_check_scalar)] = None
    """The value that the loaders pad its lists with, and return where it is absent."""
    vocabulary: str | None = None
    """The vocabulary whose ids a derived column holds."""

    @model_validator(mode="before")
    @classmethod
    def _default_packed_type(cls, data: Any) -> Any:
        if isinstance(data, dict) and (data.get("raw") or data.get("quantize")):
            return {"type": "bytes", **data}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if -1 in self.shape[1:] or 0 in self.shape:
            raise FieldError("dimensions are positive, and only the first can be -1", "shape")
        if self.optional and self.default is not None:
            raise FieldError("choose one of `optional` and `default`", "default")
        if self.packed and self.type == "string":
            raise FieldError("`raw` and `quantize` store numbers, not strings", "type")
        if self.fill is not None and (wanted := self._describe_valid_fill(self.fill)):
            raise FieldError(f"the fill {self.fill!r} does not fit the feature; give {wanted}", "fill")
        return self

    def _describe_valid_fill(self, fill: Fill) -> str | None:
        """Return what a valid fill would be, or None if `fill` fits the type that the loaders return."""
        kind = self.raw or ("float32" if self.quantize else self.type)
        if kind in ("string", "bytes"):
            return None if isinstance(fill, str) else "text, in quotes"
        if kind == "bool":
            return None if fill in (0, 1) else "true or false"
        is_number = not isinstance(fill, str | bool)
        if kind in _LARGEST_FLOAT:
            too_large = isinstance(fill, int | float) and _LARGEST_FLOAT[kind] < abs(fill) < math.inf
            return None if is_number and not too_large else f"a number within the range of {kind}"
        bits = int(kind.partition("int")[2])
        low = 0 if kind.startswith("u") else -(2 ** (bits - 1))
        fits = is_number and isinstance(fill, int) and low <= fill < low + 2**bits
        return None if fits else f"an integer from {low} to {low + 2**bits - 1}"

    @property
    def stored_fill(self) -> Fill | None:
        """The fill as the manifest stores it. JSON has no NaN or infinity, so those are text."""
        return str(self.fill) if isinstance(self.fill, float) and not math.isfinite(self.fill) else self.fill

    @property
    def value_type(self) -> str:
        """The type of the values before any packing."""
        if self.raw:
            return {"float16": "float64", "float32": "float32", "float64": "float64"}.get(self.raw, "int64")
        return "float64" if self.quantize else self.type


def _parse_feature(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


Features = dict[str, Annotated[Feature, BeforeValidator(_parse_feature, json_schema_input_type=FeatureType | Feature)]]
