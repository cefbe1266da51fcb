"""An iterable for PyTorch's `DataLoader`."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch

from recordmill.loaders.arrays import Converter
from recordmill.loaders.batches import record_batches
from recordmill.loaders.options import cut
from recordmill.loaders.shares import Share


class TorchDataset(torch.utils.data.IterableDataset):
    """Each worker reads a run of whole batches, so the length is exact and no worker needs a shard of its own."""

    def __init__(self, share: Share, converter: Converter, is_batched: bool, buffer: int | None, seed: int) -> None:
        self._share, self._converter = share, converter
        self._is_batched, self._buffer, self._seed = is_batched, buffer, seed
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Persistent workers must see it change.

    def set_epoch(self, epoch: int) -> None:
        """Choose which records each rank gets in the next shuffled pass, and their order."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._share.batches

    def __iter__(self) -> Iterator[Any]:
        worker, share, epoch = torch.utils.data.get_worker_info(), self._share, int(self._epoch)
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        first, last = (len(self) * at // count for at in (index, index + 1))
        start, stop, selection = share.start_of(first), share.start_of(last), share.selection
        # The seed has no say in the deal, so every record comes once even if each rank has a seed of its own.
        stretches = cut(share.stretches(None if self._buffer is None else epoch), start, stop)
        sizes = share.sizes(first, last) if self._is_batched else repeat(selection.records_in(1 << 20, 1024))
        seeds = [self._seed, epoch, selection.start + start]
        for batch in record_batches(selection, stretches, sizes, self._buffer, seeds):
            if self._is_batched:
                yield self._converter.plain_batch(batch)
            else:
                yield from self._converter.plain_records(batch)
