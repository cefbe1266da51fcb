"""The artifact of a `RowAnalysis` in an incremental build: a list of rows for each partition.

A partition stores its summaries under its own positions, which no other partition can change. They are renumbered to
the positions of an ordinary build on their way to the shuffle, so the analysis lists the same rows as it would there.
The list is then saved as one file for each partition, whose job translates the positions back.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.incremental.partitions import Partition
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import LINE_BITS, POSITION, Batch
from recordmill.transforms.shuffle.runs import KEY, integers_of, keys_of, take_rows
from recordmill.transforms.shuffle.spill import deserialise, serialise
from recordmill.transforms.steps.base.analysis import Analysis, Observation, PartialTables
from recordmill.transforms.steps.base.keys import ROWS, keyed, run_offsets
from recordmill.transforms.steps.base.row_analysis import MATCH, RowAnalysis, index_rows, with_numbers
from recordmill.transforms.steps.base.shared_shuffle import buckets_of
from recordmill.transforms.storage import storage


class ByPartition(Analysis[Iterable[pa.Table]]):
    """A `RowAnalysis` whose summaries are stored, and whose list is never in memory as a whole."""

    def __init__(self, analysis: RowAnalysis, partitions: Sequence[Partition]) -> None:
        super().__init__(analysis.name)
        self.analysis = analysis
        self._partition_of_file = np.zeros(sum(len(each.files) for each in partitions), np.int64)
        for index, partition in enumerate(partitions):
            self._partition_of_file[list(partition.input_indices)] = index

    def select(self, batch: Batch, artifacts: Mapping[str, Any]) -> Batch:
        return self.analysis.select(batch, artifacts)

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables | None:
        # The summaries are stored as they are. They are prepared for the shuffle after `restore`.
        summaries = earlier or PartialTables(most_bytes=self.analysis.partial_bytes)
        self.analysis.partial(batch, observation, summaries)
        return summaries if summaries.tables else None

    def restore(self, stored: pa.Table, partition: Partition, artifacts: Mapping[str, Any]) -> Iterator[pa.Table]:
        """Yield a partition's stored summaries as this build would make them, in pieces for `for_shuffle`."""
        table = self.analysis.refresh(stored, artifacts)
        table = with_numbers(table, POSITION, _build_positions(partition, integers_of(table, POSITION)))
        rows = len(table) * self.analysis.partial_bytes // max(table.nbytes, 1) + 1
        return (table[start : start + rows] for start in range(0, len(table), rows))

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        return self.analysis.reduce(tables)

    def finish(self, reduced: Iterable[pa.Table]) -> Iterable[pa.Table]:
        return self.analysis.listed_rows(reduced)

    def save(self, artifact: Iterable[pa.Table], folder: str) -> None:
        """Sort the rows by partition, on disk if they are many, and write a file for each partition that has any."""
        path, written = storage.join(folder, self.analysis.path), []
        for bucket in buckets_of((ROWS, self._keyed_by_partition(table)) for table in artifact if len(table)):
            table = bucket.table(ROWS)
            table = take_rows(table, sort_order(keys_of(table)))
            partitions = keys_of(table)
            for start, stop in pairwise(run_offsets(partitions).tolist()):
                written.append(int(partitions[start]))
                storage.write_bytes(f"{path}.{written[-1]}", serialise(table[start:stop].drop_columns(KEY)))
        storage.write_bytes(f"{path}.json", json.dumps(written).encode())

    def loader(self) -> Callable[[str], Any]:
        return partial(RowLists, self.analysis.path)

    def _keyed_by_partition(self, table: pa.Table) -> pa.Table:
        return keyed(table, self._partition_of_file[integers_of(table, POSITION) >> LINE_BITS])


class RowLists:
    """The files that `ByPartition` saved in a version's folder. Their positions are the build's."""

    def __init__(self, path: str, folder: str) -> None:
        self._path = storage.join(folder, path)
        self._written = frozenset(json.loads(storage.read_bytes(f"{self._path}.json")))

    def read(self, partition_index: int | None) -> pa.Table | None:
        """Return a partition's rows, or None if it has none."""
        if partition_index not in self._written:
            return None
        return deserialise(storage.read_bytes(f"{self._path}.{partition_index}"))


def as_artifact(listed: pa.Table | None, partition: Partition) -> pa.Table:
    """Return a partition's list as its steps see it: under its own positions, and without the rows of any other."""
    if listed is None:
        return index_rows([])
    listed = listed.select([name for name in listed.column_names if name != MATCH])
    return index_rows([with_numbers(listed, POSITION, _own_positions(partition, integers_of(listed, POSITION)))])


def _build_positions(partition: Partition, own: Indices) -> Indices:
    files = own >> LINE_BITS
    return own + (np.array(partition.input_indices)[files - partition.files[0].index] - files << LINE_BITS)


def _own_positions(partition: Partition, positions: Indices) -> Indices:
    files = positions >> LINE_BITS
    own_files = partition.files[0].index + np.searchsorted(partition.input_indices, files)
    return positions + (own_files - files << LINE_BITS)
