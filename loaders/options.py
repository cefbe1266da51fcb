"""What a reader is asked for: which records and features, in what order and form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from recordmill.schemas.errors import SpecError, unknown
from recordmill.schemas.manifest import FeatureInfo, Manifest, Shard

Names = str | Sequence[str]
Lists = Literal["padded", "ragged", "sparse"]
INTERLEAVED = 8
"""How many shards a shuffling reader draws from at once."""
_BUFFER_RECORDS, _BUFFER_BYTES = 100_000, 256 << 20


@dataclass(frozen=True, kw_only=True)
class Images:
    """How `tf_dataset` turns encoded images into float32 RGB tensors."""

    size: tuple[int, int] | None = None
    """The height and width to resize to. Batches need it."""
    scale: bool = False
    """Values in [0, 1] instead of [0, 255]."""
    flip: bool = False
    """Mirror the images of a random half of the records."""
    channels_first: bool = False
    features: Names | None = None
    """By default, the features that a `load` step read as images."""


@dataclass(frozen=True)
class Stretch:
    """The records of a shard from `start` up to `stop`."""

    shard: Shard
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def cut(stretches: Iterable[Stretch], start: int, stop: int) -> list[Stretch]:
    """Return the records from `start` up to `stop` of stretches that follow one another."""
    found, first = [], 0
    for each in stretches:
        low, high = max(start - first, 0), min(stop - first, len(each))
        found += [Stretch(each.shard, each.start + low, each.start + high)] if low < high else []
        first += len(each)
    return found


@dataclass(frozen=True)
class Selection:
    """Some features of a run of the records of some splits, which follow one another."""

    folder: str
    manifest: Manifest
    splits: tuple[str, ...]
    names: list[str]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def shards(self) -> list[Shard]:
        return shards_of(self.manifest, self.splits)

    @property
    def total(self) -> int:
        """The number of records in the splits, for all the hosts together."""
        return sum(shard.records for shard in self.shards)

    @property
    def stretches(self) -> list[Stretch]:
        return cut((Stretch(shard, 0, shard.records) for shard in self.shards), self.start, self.stop)

    def records_in(self, size: int, most: int) -> int:
        """How many records take about `size` bytes, from one to `most`. Compression is taken to save two thirds."""
        total = sum(shard.bytes for shard in self.shards) * (1 if self.manifest.compression == "none" else 3)
        return max(1, min(most, size * self.total // max(total, 1)))

    def buffer_size(self, requested: int | None) -> int:
        check_positive(shuffle_buffer=requested)
        return requested or self.records_in(_BUFFER_BYTES, _BUFFER_RECORDS)


def select(
    folder: str,
    manifest: Manifest,
    split: Names,
    features: Names | None = None,
    label: Names | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Selection:
    """Hosts get runs of records, not files, so their shares differ by one at most however few the shards are."""
    records = sum(each.records for each in shards_of(manifest, split))
    names = list(dict.fromkeys([*(manifest.all_features if features is None else listed(features)), *listed(label)]))
    check_names("feature", names, manifest.all_features)
    if not names:
        raise SpecError("`features` is empty; leave it out to read them all")
    index, count = shard
    if not 0 <= index < count:
        raise SpecError(f"`shard` is (index, count), with the index from 0 and below the count, but got {shard}")
    return Selection(
        folder, manifest, tuple(listed(split)), names, records * index // count, records * (index + 1) // count
    )


def shards_of(manifest: Manifest, split: Names) -> list[Shard]:
    """Return the shards of one split, or of several in the order given."""
    splits = listed(split)
    check_names("split", splits, manifest.splits)
    if not splits or len(set(splits)) < len(splits):
        raise SpecError(f"`split` takes a name or a list of different names, but got {split!r}")
    return [shard for name in splits for shard in manifest.splits[name].shards]


def listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def check_names(kind: str, names: Iterable[str], valid: Iterable[str]) -> None:
    for name in names:
        if name not in valid:
            raise SpecError(unknown(kind, str(name), valid))


def check_positive(**numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, int | np.integer) and number > 0):
            raise SpecError(f"`{name}` must be a positive integer, but got {number!r}")


def value_type(info: FeatureInfo) -> str:
    """The type of a feature's values as they are read back: a NumPy type's name, `string` or `bytes`."""
    return info.raw or ("float32" if info.quantize else info.type)


def labelled(values: dict[str, Any], label: Names | None) -> Any:
    """The values, or a pair of those that are no labels and those that are."""
    if label is None:
        return values
    inputs = {name: value for name, value in values.items() if name not in listed(label)}
    return inputs, values[label] if isinstance(label, str) else {name: values[name] for name in label}
