"""The options of the `group`, `window` and `join` steps."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from recordmill.schemas.base import COLUMN_LIST, Columns, FieldError, as_list
from recordmill.schemas.sources import Source
from recordmill.schemas.steps.base import StepOptions

if TYPE_CHECKING:
    from recordmill.schemas.spec import Spec


class Group(StepOptions):
    """Make one row per key. The other columns become lists."""

    by: Columns = Field(min_length=1)
    order_by: Columns = Field(default_factory=list)
    first: PositiveInt | None = None
    """Keep only the first N rows of each group."""
    last: PositiveInt | None = None
    """Keep only the last N rows of each group."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.first and self.last:
            raise FieldError("choose one of `first` and `last`", "last")
        return self


class Window(StepOptions):
    """Make one row per sliding window over the rows of a key. The other columns become lists."""

    by: Columns = Field(default_factory=list)
    order_by: Columns = Field(default_factory=list)
    size: int = Field(ge=1, le=1_000_000)
    every: PositiveInt = Field(1, lt=2**62)
    """How many rows apart the windows start."""

    def check_spec(self, spec: "Spec") -> None:
        if not self.by and spec.splits and spec.splits.fractions:
            raise FieldError(
                "without `by` all the rows are one series, which `splits.fractions` would cut at random; divide it "
                "by time with `splits.column`"
            )


def _key_pairs(value: Any) -> Any:
    return value if isinstance(value, dict) else {str(name): name for name in as_list(value)}


class Join(StepOptions):
    """Add the columns of a second source."""

    source: Source
    key: Annotated[
        dict[str, str],
        BeforeValidator(_key_pairs, json_schema_input_type=str | list[str] | dict[str, str]),
        COLUMN_LIST,
    ] = Field(min_length=1)
    """A column that both sides have, or a mapping from left name to right name."""
    how: Literal["inner", "left"] | None = None
    """`inner` drops a row that has no match, and `left` keeps it. By default it is rejected."""
    prefix: str = ""
    """A prefix for the names of the added columns."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.source.path, dict):
            raise FieldError("a joined source has no splits; give a file, a glob or a list", "source", "path")
        return self
