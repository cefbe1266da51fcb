"""The options of the `tokenize` and `lookup` steps."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from recordmill.schemas.base import Misplaced, Model, listed


class IdOptions(Model):
    """How a list of ids is filtered, cut and filled."""

    max_length: PositiveInt | None = None
    """The most ids, start and end tokens included."""
    pad: bool = False
    """Fill to `max_length`."""
    start: bool = False
    end: bool = False
    min_length: NonNegativeInt = 0
    """Filter out rows with fewer ids, before start and end tokens are added."""
    max_unknown: float | None = Field(None, ge=0, le=1)
    """Filter out rows with a larger share of unknown tokens."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pad and self.max_length is None:
            raise Misplaced("`pad` fills to `max_length`, which is not set", "pad")
        if self.max_length is not None and self.max_length < self.start + self.end:
            raise Misplaced("`max_length` leaves no room for the start and end tokens", "max_length")
        return self


class ToIds(IdOptions):
    """Turn a column into ids."""

    from_: str = Field(alias="from")
    to: str
    vocabulary: str

    @property
    def inputs(self) -> list[str]:
        return listed(self.from_)


class TextOptions(Model):
    """What kind of text `tokenize` reads, and what becomes of a long one."""

    truncate: Literal["longest_first", "first", "second"] = "longest_first"
    """Which text of a pair loses its last tokens."""
    every: PositiveInt | None = None
    """Instead of truncating, give a row for each window of the text. Windows start this many tokens apart."""
    words: bool = False
    """The column is a list of words, and gives one list of ids."""
    chat: bool | str = False
    """The column is a list of {role, content}. `true` takes the model's template, and text is a template itself."""


class Tokenize(ToIds):
    """Turn text into ids."""
