"""The `sources` section: each entry is a source of any format, with its own steps."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, create_model

from recordmill.schemas.base import Model
from recordmill.schemas.sources import BaseSource, format_models
from recordmill.schemas.steps import StepSpec

SOURCE_COLUMN = "_source"


class _WithSteps(Model):
    steps: list[StepSpec] = Field(default_factory=list)
    """Steps for this source's rows only. They run before the sources are combined."""


def _add_steps(model: type[BaseSource]) -> type[Model]:
    """Define the model of a format with `steps`, under a name in this module so that it can be pickled."""
    name = f"Named{model.__name__}"
    globals()[name] = create_model(name, __base__=(_WithSteps, model), __module__=__name__, __doc__=model.__doc__)
    return globals()[name]


if TYPE_CHECKING:

    class NamedSource(_WithSteps, BaseSource): ...

else:
    NamedSource = Annotated[reduce(or_, map(_add_steps, format_models())), Field(discriminator="format")]
