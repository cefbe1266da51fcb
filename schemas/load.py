"""These are the options of the `load` step."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from recordmill.schemas.base import Misplaced, Model
from recordmill.schemas.step_files import StepFiles


class Load(Model):
    """Read the file that a column names."""

    from_: str = Field(alias="from")
    to: str
    as_: Literal["bytes", "image", "audio", "npy"] = Field("bytes", alias="as")
    root: str | None = None
    """The folder for relative names. By default the spec's."""
    resize: tuple[PositiveInt, PositiveInt] | None = None
    """For images: [height, width]."""
    sample_rate: PositiveInt | None = None
    """For audio: resample to this rate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, kind in (("resize", "image"), ("sample_rate", "audio")):
            if getattr(self, key) and self.as_ != kind:
                raise Misplaced(f"`{key}` goes with `as: {kind}`", key)
        return self

    @property
    def files(self) -> StepFiles:
        return StepFiles(media=self)
