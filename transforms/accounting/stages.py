"""A stage is a part of a pass at which rows are counted."""

from dataclasses import dataclass
from enum import Enum, auto


class StageKind(Enum):
    READ = auto()
    """With several sources, this is the sum of the rows that their own stages read."""
    SOURCE_READ = auto()
    JOINED_READ = auto()
    STEP = auto()
    JOIN = auto()
    ENCODE = auto()
    TRANSFER = auto()
    """Rows only travel between workers here. Such a stage is checked, but is not listed in the manifest."""


@dataclass(frozen=True)
class Stage:
    kind: StageKind
    name: str
    """How the stage is shown to users. Nothing is ever read out of it."""
    source: str | None = None
    """The one of several sources whose rows alone come here."""


READ = Stage(StageKind.READ, "read")
ENCODE = Stage(StageKind.ENCODE, "encode")
UNITE = Stage(StageKind.STEP, "sources together")


def source_read(source: str) -> Stage:
    return Stage(StageKind.SOURCE_READ, f"sources.{source} read", source)


def transfer(name: str) -> Stage:
    return Stage(StageKind.TRANSFER, name)
