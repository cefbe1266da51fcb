"""A stage is a part of a pass at which rows are counted."""

from dataclasses import dataclass
from enum import Enum, auto


class StageKind(Enum):
    READ = auto()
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


READ = Stage(StageKind.READ, "read")
ENCODE = Stage(StageKind.ENCODE, "encode")


def transfer(name: str) -> Stage:
    return Stage(StageKind.TRANSFER, name)
