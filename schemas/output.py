"""The `splits`, `output`, `checks` and `limits` sections."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from recordmill.schemas.base import Columns, Misplaced, Model, Name, Size


def _parse_share(value: Any) -> Any:
    if isinstance(value, str) and value.endswith("%"):
        try:
            return float(value[:-1]) / 100
        except ValueError:
            raise ValueError(f'{value!r} is not a share; write one such as "1%"') from None
    return value


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_share, json_schema_input_type=float | str)]


class Splits(Model):
    """Divide the rows by a seeded hash of a key, or by a column."""

    fractions: dict[Name, Share] | None = Field(None, min_length=1)
    key: Columns | None = Field(None, min_length=1)
    """Rows with the same key go to the same split. By default the key of `group` or `dedupe`, or the row."""
    stratify: str | None = None
    """Divide the keys of each value of this column by the fractions."""
    column: str | None = None
    """The column that names each row's split."""
    names: list[Name] | None = Field(None, min_length=1)
    """The values that `column` may take."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fractions is not None and self.column is None and self.names is None:
            if not math.isclose(total := sum(self.fractions.values()), 1, abs_tol=1e-6):
                raise Misplaced(f"the fractions add up to {total:g}, not 1", "fractions")
        elif self.fractions is not None or self.key is not None or self.column is None or self.names is None:
            raise ValueError("give either `fractions` with an optional `key`, or `column` with `names`")
        elif self.stratify is not None:
            raise Misplaced("`stratify` goes with `fractions`", "stratify")
        elif len(set(self.names)) < len(self.names):
            raise Misplaced("a split is named twice", "names")
        return self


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
    """What makes one part. Each part has shards of its own, and is converted again only if it has changed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        codec = "zstd" if self.format == "arrayrecord" else "gzip"
        if self.compression not in ("none", codec):
            raise Misplaced(f"with `format: {self.format}`, the compression is `none` or `{codec}`", "compression")
        if self.index and self.format == "arrayrecord":
            raise Misplaced("an ArrayRecord file holds its own index; drop `index`", "index")
        if self.index and self.compression != "none":
            raise Misplaced("an index holds offsets into uncompressed shards; drop `compression`", "index")
        return self


class Checks(Model):
    """What must hold for a version to be published."""

    max_rejected: int | str = 0
    """A count, or a share of the rows read, such as "1%"."""
    min_records: NonNegativeInt = 1
    max_shrink: Share | None = None
    """The largest share of its records that a split may lose against the current version."""
    max_drift: Share | dict[str, Share] | None = None
    """The largest distance of a feature's distribution from the current version's: one for all, or one for each."""
    max_skew: Share | dict[str, Share] | None = None
    """As `max_drift`, for each split against `train`."""
    max_new_drift: Share | dict[str, Share] | None = None
    """As `max_drift`, for each new or changed part of an incremental build."""
    allow_schema_change: bool = False
    """Publish even if the features differ from the current version's."""

    @field_validator("max_rejected", mode="before")
    @classmethod
    def _check_max_rejected(cls, value: Any) -> Any:
        if str(value).isdecimal():
            return int(value)
        if not (isinstance(value, str) and value.endswith("%") and 0 <= _parse_share(value) <= 1):
            raise ValueError('give a count, or a share in quotes such as "1%"')
        return value

    def tolerates(self, rejected: int, share: float) -> bool:
        """Return whether `max_rejected` allows rejects of this number and share."""
        if isinstance(self.max_rejected, int):
            return rejected <= self.max_rejected
        return min(share, 1) <= _parse_share(self.max_rejected) * (1 + 1e-12)


class Limits(Model):
    """Sizes past which input is refused, so that a wrong file cannot exhaust memory."""

    max_line_size: Size = 64 << 20
    """The longest line, or row with quoted line breaks."""
    max_record_size: Size = 256 << 20
    """The largest record, read or written, and the largest loaded file."""
    max_group_size: Size = 128 << 20
    """A larger group is rejected."""
    max_nesting: PositiveInt = Field(64, le=256)
    """The deepest nesting of JSON arrays and objects."""
