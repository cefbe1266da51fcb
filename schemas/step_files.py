"""This is how a step's model tells which files it reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recordmill.schemas.sources import Source

if TYPE_CHECKING:
    from recordmill.schemas.load import Load


@dataclass(frozen=True)
class StepFiles:
    """A step names the files that it reads. The models do so, since an unchanged build must not import the steps."""

    source: Source | None = None
    """A second source, at the key `source`."""
    code: str | None = None
    template: str | None = None
    media: "Load | None" = None
