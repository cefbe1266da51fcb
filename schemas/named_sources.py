"""The `sources` section: each entry is a source of any format, with its own steps."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from recordmill.schemas import sources
from recordmill.schemas.base import Misplaced, Model
from recordmill.schemas.steps import StepSpec

SOURCE_COLUMN = "_source"
_OWN_STEPS = ("derive", "filter", "require", "explode", "load", "python")


class _WithSteps(Model):
    steps: list[StepSpec] = Field(default_factory=list)
    """Steps for this source's rows only. They run before the sources are combined."""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        for index, step in enumerate(self.steps):
            if step.kind not in _OWN_STEPS:
                raise Misplaced(
                    f"a source's own steps are {', '.join(_OWN_STEPS)}; put `{step.kind}` under the spec's `steps`, "
                    f"where the column {SOURCE_COLUMN} tells the sources apart",
                    *("steps", index, step.kind),
                )
        return self


class NamedDelimited(_WithSteps, sources.DelimitedSource):
    """Comma- or tab-separated values, with steps."""


class NamedLines(_WithSteps, sources.LinesSource):
    """A row per line, with steps."""


class NamedJson(_WithSteps, sources.JsonSource):
    """JSON objects or arrays, with steps."""


class NamedPickle(_WithSteps, sources.PickleSource):
    """Pickled columns or rows, with steps."""


class NamedConll(_WithSteps, sources.ConllSource):
    """A row per sentence, with steps."""


class NamedPlainText(_WithSteps, sources.PlainTextSource):
    """CoNLL-U sentences or FASTA sequences, with steps."""


class NamedPlain(_WithSteps, sources.PlainSource):
    """Parquet or npz columns, or a row per file, with steps."""


class NamedTfrecord(_WithSteps, sources.TfrecordSource):
    """Example or SequenceExample records, with steps."""


NamedSource = Annotated[
    NamedDelimited | NamedLines | NamedJson | NamedPickle | NamedConll | NamedPlainText | NamedPlain | NamedTfrecord,
    Field(discriminator="format"),
]
