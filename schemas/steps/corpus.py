"""The options of the `near_dedupe` and `decontaminate` steps."""

from typing import Self

from pydantic import Field, model_validator

from recordmill.schemas.base import FieldError, Names
from recordmill.schemas.sources import Source
from recordmill.schemas.steps.base import StepOptions


class NearDedupe(StepOptions):
    """Keep one row of each cluster of nearly equal texts, across all splits and sources."""

    lists_dropped_rows = True

    from_: str = Field(alias="from")
    similarity: float = Field(0.8, ge=0.2, le=1)
    """The lowest Jaccard index of their n-grams at which two texts count as duplicates."""
    ngram: int = Field(5, ge=1, le=100)
    """The number of words in an n-gram. A shorter text is one n-gram."""


class Decontaminate(StepOptions):
    """Filter out the rows that share an n-gram with an item of another source, such as a benchmark."""

    lists_dropped_rows = True

    from_: str = Field(alias="from")
    source: Source
    column: str | None = None
    """The other source's column. By default it has the name in `from`."""
    ngram: int = Field(13, ge=1, le=100)
    """The number of words in an n-gram. A shorter item is matched whole, and one under 4 words must equal the text."""
    splits: Names = Field(default_factory=lambda: ["train"], min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.source.path, dict):
            raise FieldError("this source has no splits; give a file, a glob or a list", "source", "path")
        return self
