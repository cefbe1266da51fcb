"""An iterable for PyTorch's `DataLoader`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from recordmill.loaders.arrays import Converter
from recordmill.loaders.batches import record_batches
from recordmill.loaders.options import Selection


class TorchDataset(torch.utils.data.IterableDataset):
    """Each worker reads a run of whole batches, so the length is exact and no worker needs a shard of its own."""

    def __init__(
        self, selection: Selection, converter: Converter, batch_size: int | None, buffer: int | None, seed: int
    ) -> None:
        self._selection, self._converter = selection, converter
        self._batch_size, self._buffer, self._seed = batch_size, buffer, seed
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Persistent workers must see it change.

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffled order of the next pass."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return -(-len(self._selection) // (self._batch_size or 1))

    def __iter__(self) -> Iterator[Any]:
        worker, whole = torch.utils.data.get_worker_info(), self._selection
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        start, stop = (whole.start + len(self) * at // count * (self._batch_size or 1) for at in (index, index + 1))
        part = replace(whole, start=start, stop=min(stop, whole.stop))
        size = self._batch_size or whole.records_in(1 << 20, 1024)
        for batch in record_batches(part, size, self._buffer, [self._seed, int(self._epoch)]):
            if self._batch_size:
                yield self._converter.plain_batch(batch)
            else:
                yield from self._converter.plain_records(batch)
