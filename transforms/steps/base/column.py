"""Lineage is what the spec alone tells about the columns at one place in the steps."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from recordmill.schemas.manifest import IdSource
from recordmill.transforms.sources.parts import LINE_COLUMN, PATH_COLUMN
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.sources.registry import reader_class

Levels = tuple[Hashable, ...]
"""A marker for each level of lists that a column may have, outermost first.

Where a column and a note have the same marker, their lists run side by side, so `explode` can divide the note too.
"""
_DEEPEST_LEVEL = 8


@dataclass(frozen=True)
class Loss:
    """A column that tells which tokens are trained."""

    form: Literal["mask", "labels", "of mask", "of ids"]
    """The last two are derived in some other way: from masks alone, or from ids or labels too."""
    ids: IdSource | None = None
    """The ids beside which it runs."""


@dataclass(frozen=True)
class Lineage:
    untyped: bool = False
    """Whether the column is text from a source, with no declared type."""
    derived: bool = False
    vocabulary: str | None = None
    ids: IdSource | None = None
    fill: int | None = None
    """What must pad it, where neither 0 nor a vocabulary's pad id may."""
    loss: Loss | None = None
    image: bool = False
    exploded: bool = False
    levels: Levels = ()
    length_note: str | None = None
    """For padded lists, the note that has their lengths before the padding."""

    @property
    def is_padded(self) -> bool:
        return self.length_note is not None or (self.ids is not None and self.ids.options.pad)


class KnownColumns(dict[str, Lineage]):
    """Maps each column that is known to exist to its lineage."""

    def __init__(self, read_plan: ReadPlan) -> None:
        """Start from the columns of a source."""
        untyped = reader_class(read_plan.options.format).untyped
        for name in read_plan.seen or read_plan.names:
            if name in read_plan.from_places:
                is_text = name not in (PATH_COLUMN, LINE_COLUMN)
            else:
                is_text = untyped and name != FILE_COLUMN
            is_untyped = is_text and name not in read_plan.types
            self[name] = Lineage(untyped=is_untyped, levels=new_levels((read_plan.at, name)))
        self.from_places = read_plan.from_places
        self.complete = bool(read_plan.seen)
        """Whether there can be no other columns."""
        self.note_levels: dict[str, Levels] = {}


def new_levels(maker: Hashable) -> Levels:
    """Return the markers of lists that run beside no others yet."""
    return tuple((maker, level) for level in range(_DEEPEST_LEVEL))
