"""The base class of the steps' options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from recordmill.schemas.base import Model
from recordmill.schemas.sources import Source
from recordmill.schemas.vocabularies import Role

if TYPE_CHECKING:
    from recordmill.schemas.spec import Spec
    from recordmill.schemas.steps.load import Load


@dataclass(frozen=True)
class StepFiles:
    """The files that a step reads. A change to any of them makes a new version."""

    source: Source | None = None
    """A second source, under the step's key `source`."""
    code: str | None = None
    """A Python file."""
    template: str | None = None
    """A chat template."""
    media: "Load | None" = None
    """The options of a step that reads the files that a column names."""


class StepOptions(Model):
    """The options of a step, and the facts about them that are needed without importing the step.

    Some options work alike in every step, and need no code:

    - An option of type `Columns` accepts ranges such as `I1..I13`.
    - `vocabulary` must name one of the spec's vocabularies.
    - `splits` must list some of the spec's splits.
    - `source` is a second source, whose files are inputs of the build.

    Example:
        class Concatenate(StepOptions):
            columns: Columns
            to: str
    """

    path_keys: ClassVar[tuple[str, ...]] = ()
    """The options that may hold a URL. Its credentials are removed before the spec is stored."""
    lists_dropped_rows: ClassVar[bool] = False
    """Whether the step lists each row that it filters in `dropped/`. `verify` then counts those lines."""

    @property
    def files(self) -> StepFiles:
        """The files that the step reads."""
        return StepFiles(source=getattr(self, "source", None))

    @property
    def special_tokens(self) -> list[Role]:
        """The special tokens that the step writes. Its `vocabulary` reserves ids for them."""
        return []

    def check_spec(self, spec: "Spec") -> None:
        """Raise `FieldError` if the options conflict with another section of the spec."""
