"""The options of the `pack` and `mask` steps."""

from typing import Literal, Self

from pydantic import Field, model_validator

from recordmill.schemas.base import Columns, FieldError
from recordmill.schemas.errors import unknown
from recordmill.schemas.steps.base import StepOptions
from recordmill.schemas.vocabularies import Role

MAX_LENGTH = 1 << 20
"""The most items that a packed record, or a list of masked positions, may have."""


class Pack(StepOptions):
    """Join the rows of each split into sequences of one length. The other columns are dropped."""

    columns: Columns = Field(min_length=1)
    """Lists that are equally long in each row."""
    length: int = Field(ge=1, le=MAX_LENGTH)
    how: Literal["concatenate", "whole"]
    """`concatenate` cuts one stream every `length` items. `whole` never splits a row of at most `length` items."""
    remainder: Literal["drop", "pad"] | None = None
    """With `concatenate`, what becomes of the end of each split's stream. By default `drop`."""
    too_long: Literal["cut", "truncate", "reject"] | None = None
    """With `whole`, what becomes of a row longer than `length`. By default `cut`, or `reject` with a loss column."""
    segment_ids: str | None = None
    """A new column that numbers the rows of a sequence from 1, and is 0 on padding."""
    positions: str | None = None
    """A new column that counts from 0 in each segment, and is 0 on padding."""
    fill: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """What a column is padded with. By default its feature's `fill`, -100 for labels, its pad id, or else 0."""
    """The value that pads a column. By default its feature's `fill`, -100 for labels, its pad id, or else 0."""
    shuffle: bool = False
    """Put the rows in a seeded random order first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.remainder and self.how != "concatenate":
            raise FieldError("`remainder` goes with `how: concatenate`; `whole` pads every sequence", "remainder")
        if self.too_long and self.how != "whole":
            raise FieldError("`too_long` goes with `how: whole`; `concatenate` cuts rows anywhere", "too_long")
        if len(set(self.columns)) < len(self.columns):
            raise FieldError("a column is listed twice", "columns")
        for option, others in (("segment_ids", self.columns), ("positions", [*self.columns, self.segment_ids])):
            if (name := getattr(self, option)) is not None and name in others:
                raise FieldError(f"this step already gives a column {name!r}; choose another name", option)
        for name in self.fill:
            if name not in self.columns:
                raise FieldError(unknown("packed column", name, self.columns), "fill", name)
        return self

    @property
    def pads(self) -> bool:
        return self.how == "whole" or self.remainder == "pad"


class Mask(StepOptions):
    """Mask some ids of each list, as BERT's pre-training does, and record what they were."""

    from_: str = Field(alias="from")
    """The lists of ids, which are changed in place."""
    vocabulary: str
    prefix: str = "masked_lm"
    """The new columns are PREFIX_positions, PREFIX_ids and PREFIX_weights."""
    rate: float = Field(0.15, gt=0, le=1)
    """The share of the ids that are chosen."""
    most: int | None = Field(None, ge=1, le=MAX_LENGTH)
    """The most ids that are chosen, and the length of the new columns.

    By default `rate` times the length that `max_length` or `pack` gives, rounded up.
    """
    whole_words: bool = False
    """Choose all the pieces of a word, or none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_ in self.new_columns:
            raise FieldError(f"this prefix would replace {self.from_!r}; choose another", "prefix")
        return self

    @property
    def new_columns(self) -> tuple[str, str, str]:
        return f"{self.prefix}_positions", f"{self.prefix}_ids", f"{self.prefix}_weights"

    @property
    def special_tokens(self) -> list[Role]:
        return ["mask"]
