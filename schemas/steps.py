"""The `steps` section: one model for each step's options."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from recordmill.schemas.base import Columns, Misplaced, Model, Sql, listed
from recordmill.schemas.corpus_steps import Decontaminate, NearDedupe
from recordmill.schemas.errors import unknown
from recordmill.schemas.fitted_steps import Bucketize, Fill, Hash, Scale
from recordmill.schemas.id_steps import IdOptions as IdOptions
from recordmill.schemas.id_steps import ToIds as ToIds
from recordmill.schemas.id_steps import Tokenize
from recordmill.schemas.load import Load
from recordmill.schemas.sampling_steps import Resample, Window
from recordmill.schemas.sequence_steps import Mask, Pack
from recordmill.schemas.sources import Source
from recordmill.schemas.step_files import StepFiles


class Group(Model):
    """A row per key. The other columns become lists."""

    by: Columns = Field(min_length=1)
    order_by: Columns = Field(default_factory=list)
    first: PositiveInt | None = None
    """Keep only the first N rows of each group."""
    last: PositiveInt | None = None
    """Keep only the last N rows of each group."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.first and self.last:
            raise Misplaced("choose one of `first` and `last`", "last")
        return self


def _key_pairs(value: Any) -> Any:
    return value if isinstance(value, dict) else {str(name): name for name in listed(value)}


class Join(Model):
    """Add the columns of a second source."""

    source: Source
    key: Annotated[
        dict[str, str], BeforeValidator(_key_pairs, json_schema_input_type=str | list[str] | dict[str, str])
    ] = Field(min_length=1)
    """A column that both sides have, or a mapping from left name to right name."""
    how: Literal["inner", "left"] | None = None
    """`inner` drops a row that has no match, and `left` keeps it. By default it is rejected."""
    prefix: str = ""
    """Put before the names of the added columns."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.source.path, dict):
            raise Misplaced("a joined source has no splits; give a file, a glob or a list", "source", "path")
        return self

    @property
    def files(self) -> StepFiles:
        return StepFiles(source=self.source)


class Each(Model):
    """Repeat steps for several columns, with each one's name in place of `$column`."""

    column: Columns = Field(min_length=1)
    """A list of columns, or a range such as I1..I13."""
    steps: list[dict[str, Any]]


class StepSpec(Model):
    """One step: a mapping with a single key."""

    derive: dict[str, Sql] | None = Field(None, min_length=1)
    """Add or replace columns, in order."""
    filter: Sql | None = None
    """Keep the rows where this is true."""
    require: Sql | None = None
    """Reject the rows where this is not true."""
    explode: Columns | None = Field(None, min_length=1)
    """A row per item of this list column, or of several lists side by side."""
    tokenize: Tokenize | None = None
    lookup: ToIds | None = None
    group: Group | None = None
    join: Join | None = None
    dedupe: Columns | None = Field(None, min_length=1)
    """Keep one row of each key, across splits: the first that is held out, or else the first."""
    near_dedupe: NearDedupe | None = None
    decontaminate: Decontaminate | None = None
    load: Load | None = None
    python: str | None = None
    """file.py:function, from Arrow batch to Arrow batch."""
    fill: Fill | None = None
    scale: Scale | None = None
    bucketize: Bucketize | None = None
    hash: Hash | None = None
    window: Window | None = None
    resample: Resample | None = None
    pack: Pack | None = None
    mask: Mask | None = None
    each: Each | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise Misplaced(unknown("step", str(key), cls.model_fields), str(key))
            if sum(value is not None for value in data.values()) != 1:
                raise ValueError("a step has exactly one key with a value; start each step with its own '-'")
        return data

    @field_validator("python")
    @classmethod
    def _check_python(cls, value: str | None) -> str | None:
        if value is not None and not (value.rpartition(":")[0] and value.rpartition(":")[2].isidentifier()):
            raise ValueError("write it as file.py:function")
        return value

    @property
    def kind(self) -> str:
        return next(name for name in type(self).model_fields if getattr(self, name) is not None)

    @property
    def options(self) -> Any:
        return getattr(self, self.kind)

    @property
    def files(self) -> StepFiles:
        if self.python:
            return StepFiles(code=self.python.rpartition(":")[0])
        return getattr(self.options, "files", StepFiles())
