"""The shard of each record follows from the records' order and sizes, not from how they were batched."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recordmill.schemas.errors import SpecError
from recordmill.schemas.output import Output
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Indices, canonical
from recordmill.transforms.output.order import RECORD, Extent, weights_of
from recordmill.transforms.shuffle.spill import Block
from recordmill.transforms.sources.parts import InputFile

MAX_SHARDS = 99_999


@dataclass(frozen=True)
class ShardId:
    split: int
    index: int
    count: int


@dataclass(frozen=True)
class SplitPlan:
    """A split's blocks are laid end to end by weight, and cut into `count` shards."""

    split: int
    output: Output
    starts: dict[tuple[int, ...], int]
    """The weight before each block, by its `order`."""
    total: int
    count: int
    window: int
    """When cutting by size, the weight of a shard."""
    files: Indices
    """For `shards: per_file`, each shard's input."""

    def shards(self) -> Iterator[ShardId]:
        return (ShardId(self.split, index, self.count) for index in range(self.count))

    def assign(self, extent: Extent, block: Block) -> Iterator[tuple[ShardId, Block]]:
        """Yield the block's records in each shard that has any."""
        start = self.starts[extent.order]
        if self.output.shards == "per_file":
            first = last = int(np.searchsorted(self.files, extent.file))
        else:
            first, last = self._shard_of(np.array([start, start + extent.weight - 1])).tolist()
        if first == last:
            yield ShardId(self.split, first, self.count), block
            return
        shards = self._shard_of(start + np.cumsum(weights_of(canonical(block.load()[RECORD]), self.output)) - 1)
        found, firsts, counts = (part.tolist() for part in np.unique(shards, return_index=True, return_counts=True))
        for shard, row, rows in zip(found, firsts, counts, strict=True):
            yield ShardId(self.split, shard, self.count), block.slice(row, row + rows)

    def _shard_of(self, offsets: Indices) -> Indices:
        """Return the shard of the record whose last unit of weight is at each offset."""
        return offsets // self.window if self.output.shards is None else offsets * self.count // self.total


def files_with_shards(spec: Spec, files: Sequence[InputFile]) -> list[list[InputFile]]:
    """Return, for each split, the inputs that get a shard of their own in it. Only `shards: per_file` has any."""
    if spec.output.shards != "per_file":
        return [[] for _ in spec.split_names]
    by_path = spec.splits_by_path
    return [[file for file in files if not by_path or file.split == split] for split in range(len(spec.split_names))]


def plan_shards(
    extents: Iterable[Extent], outputs: Sequence[Output], files: Sequence[Sequence[int]]
) -> list[SplitPlan]:
    """Return a plan for each split. `files` are the inputs that may have rows in each."""
    by_split: list[list[Extent]] = [[] for _ in outputs]
    for extent in extents:
        by_split[extent.split].append(extent)
    plans = []
    for split, (output, blocks) in enumerate(zip(outputs, by_split, strict=True)):
        starts, total = {}, 0
        for extent in sorted(blocks, key=lambda extent: extent.order):
            starts[extent.order] = total
            total += extent.weight
        count, window = _divide(total, max((extent.heaviest for extent in blocks), default=1), output.shard_size)
        count = len(files[split]) if output.shards == "per_file" else output.shards or count  # type: ignore[assignment]
        if count > MAX_SHARDS:
            raise SpecError(f"this gives {count:,} shards, over the limit of {MAX_SHARDS:,} for a split", ("output",))
        plans.append(SplitPlan(split, output, starts, total, count, window, np.array(files[split], np.int64)))
    return plans


def _divide(total: int, heaviest: int, shard_size: int) -> tuple[int, int]:
    """Return the number of even shards and the weight of each. It leaves room for the record that straddles a cut."""
    if total <= shard_size and (2 * heaviest + 1 < shard_size or total <= heaviest):
        return 1, max(total, 1)
    window = max(_ceiling(total, _ceiling(total, max(shard_size - heaviest, 1))), heaviest)
    return max(_ceiling(total, window), 1), window


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
