"""The `output`, `checks` and `limits` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from recordmill.schemas.base import FieldError, Model, Share, Size, parse_share

ShardCount = Annotated[int, Field(ge=1, le=99_999)]


class Output(Model):
    """How the records are laid out in files."""

    format: Literal["tfrecord", "arrayrecord"] = "tfrecord"
    shuffle: bool = False
    compression: Literal["none", "gzip", "zstd"] = "none"
    """`gzip` goes with TFRecord, and `zstd` with ArrayRecord."""
    shard_size: Size = 128 << 20
    """The most bytes in a shard, before compression."""
    shards: ShardCount | Literal["per_file"] | dict[str, ShardCount] | None = None
    """A number of shards for every split or for each, or one shard for each input file."""
    index: bool = False
    """Write an `offset size` index beside each shard."""
    incremental: Literal["file", "folder"] | None = None
    """The unit of input that is one partition. Each has its own shards, and is converted again only if it changed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        codec = "zstd" if self.format == "arrayrecord" else "gzip"
        if self.compression not in ("none", codec):
            raise FieldError(f"with `format: {self.format}`, the compression is `none` or `{codec}`", "compression")
        if self.index and self.format == "arrayrecord":
            raise FieldError("an ArrayRecord file holds its own index; drop `index`", "index")
        if self.index and self.compression != "none":
            raise FieldError("an index holds offsets into uncompressed shards; drop `compression`", "index")
        return self


class Checks(Model):
    """What must hold for a version to be published."""

    max_rejected: int | str = 0
    """A count, or a share of the rows read, such as "1%"."""
    min_records: NonNegativeInt = 1
    max_shrink: Share | None = None
    """The largest share of its records that a split may lose against the current version. Left out, it is 50% for
    splits that had at least 100 records, while the spec is unchanged."""
    max_unknown_rise: Share | None = None
    """The largest rise in a feature's share of unknown ids since the current version. Left out, it is 25 percentage
    points while the spec is unchanged."""
    max_drift: Share | dict[str, Share] | None = None
    """The largest distance of a feature's distribution from the current version's: one for all, or one for each."""
    max_skew: Share | dict[str, Share] | None = None
    """As `max_drift`, for each split against `train`."""
    max_new_drift: Share | dict[str, Share] | None = None
    """As `max_drift`, for each new or changed partition of an incremental build."""
    allow_schema_change: bool = False
    """Publish even if the features differ from the current version's."""
    allow_split_change: bool = False
    """Publish even if rows that the current version has in train are now held out."""

    @field_validator("max_rejected", mode="before")
    @classmethod
    def _check_max_rejected(cls, value: Any) -> Any:
        if str(value).isdecimal():
            return int(value)
        if not (isinstance(value, str) and value.endswith("%") and 0 <= parse_share(value) <= 1):
            raise ValueError('give a count, or a share in quotes such as "1%"')
        return value

    def tolerates(self, rejected: int, share: float) -> bool:
        """Return whether `max_rejected` allows rejects of this number and share."""
        if isinstance(self.max_rejected, int):
            return rejected <= self.max_rejected
        return min(share, 1) <= parse_share(self.max_rejected) * (1 + 1e-12)


class Limits(Model):
    """Size limits on the input, so that a wrong file cannot exhaust memory."""

    max_line_size: Size = 64 << 20
    """The longest line, or row with quoted line breaks."""
    max_record_size: Size = 256 << 20
    """The largest record, read or written, and the largest loaded file."""
    max_group_size: Size = 128 << 20
    """A larger group is rejected."""
    max_nesting: PositiveInt = Field(64, le=256)
    """The deepest nesting of JSON arrays and objects."""
