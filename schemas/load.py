"""These are the options of the `load` step."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from recordmill.schemas.base import Misplaced, Model
from recordmill.schemas.step_files import StepFiles

_KIND_OF_KEY = {"resize": "image", "height": "image", "width": "image", "exif": "image", "sample_rate": "audio"}


class Side(Model):
    """Scale an image so that one of its sides has this many pixels, and keep its aspect ratio."""

    shorter: PositiveInt | None = None
    longer: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.shorter is None) == (self.longer is None):
            raise ValueError("give one of `shorter` and `longer`")
        return self


Resize = tuple[PositiveInt, PositiveInt] | Side


class Load(Model):
    """Read the file that a column names."""

    from_: str = Field(alias="from")
    to: str
    as_: Literal["bytes", "image", "audio", "npy"] = Field("bytes", alias="as")
    content: bool = False
    """The column holds each file's bytes, not its name."""
    root: str | None = None
    """The folder for relative names. By default the spec's."""
    confine: bool = False
    """Reject a row whose name leads outside `root`."""
    resize: Resize | None = None
    """For images: [height, width], {shorter: N} or {longer: N}."""
    height: str | None = None
    """For images: a new column with the stored image's height."""
    width: str | None = None
    """For images: a new column with the stored image's width."""
    exif: Literal["apply", "ignore"] = "apply"
    """For images: whether they are turned as their EXIF orientation says."""
    sample_rate: PositiveInt | None = None
    """For audio: resample to this rate."""

    @field_validator("resize", mode="before")
    @classmethod
    def _check_resize(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return Side.model_validate(value)
        if not (value is None or isinstance(value, Side) or (isinstance(value, list | tuple) and len(value) == 2)):
            raise ValueError("write [height, width], {shorter: N} or {longer: N}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, kind in _KIND_OF_KEY.items():
            if getattr(self, key) != type(self).model_fields[key].default and self.as_ != kind:
                raise Misplaced(f"`{key}` goes with `as: {kind}`", key)
        for key in ("root", "confine"):
            if self.content and getattr(self, key):
                raise Misplaced(f"`{key}` is about file names, but with `content` the column holds none", key)
        if self.height is not None and self.height in (self.to, self.width):
            raise Misplaced("`height` needs a column of its own", "height")
        if self.width == self.to:
            raise Misplaced("`width` needs a column of its own", "width")
        return self

    @property
    def files(self) -> StepFiles:
        return StepFiles() if self.content else StepFiles(media=self)
