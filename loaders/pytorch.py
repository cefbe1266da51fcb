"""An iterable for PyTorch's `DataLoader`."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch

from recordmill.loaders.arrays import NumpyConverter
from recordmill.loaders.batches import record_batches
from recordmill.loaders.options import slice_ranges
from recordmill.loaders.ranks import RankSlice


class TorchDataset(torch.utils.data.IterableDataset):
    """The result of `Dataset.torch_dataset`.

    Each worker reads a range of whole batches, so the length is exact and no worker needs a shard of its own.
    """

    def __init__(
        self, rank_slice: RankSlice, converter: NumpyConverter, is_batched: bool, buffer: int | None, seed: int
    ) -> None:
        self._slice, self._converter = rank_slice, converter
        self._is_batched, self._buffer, self._seed = is_batched, buffer, seed
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Persistent workers must see it change.

    def set_epoch(self, epoch: int) -> None:
        """Choose each rank's records, and their order, for the next shuffled pass.

        Args:
            epoch: The number of the pass. It must be the same on every rank.

        Example:
            for epoch in range(10):
                batches.set_epoch(epoch)
                train(loader)
        """
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._slice.batches

    def __iter__(self) -> Iterator[Any]:
        worker, rank_slice, epoch = torch.utils.data.get_worker_info(), self._slice, int(self._epoch)
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        first, last = (len(self) * at // count for at in (index, index + 1))
        start, stop, selection = rank_slice.start_of(first), rank_slice.start_of(last), rank_slice.selection
        # Only the epoch assigns records to ranks, so each is read once even if the ranks have different seeds.
        ranges = slice_ranges(rank_slice.ranges(None if self._buffer is None else epoch), start, stop)
        sizes = rank_slice.sizes(first, last) if self._is_batched else repeat(selection.records_in(1 << 20, 1024))
        seeds = [self._seed, epoch, selection.start + start]
        for batch in record_batches(selection, ranges, sizes, self._buffer, seeds):
            if self._is_batched:
                yield self._converter.plain_batch(batch)
            else:
                yield from self._converter.plain_records(batch)
