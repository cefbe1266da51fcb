"""Sorted runs for the tests of the shuffle, and the buckets that they should end up in."""

import numpy as np
import pyarrow as pa

from recordmill.transforms.shuffle.runs import KEY, RunWriter


def runs_of(keys, spill, count):
    """Return about `count` runs on two sides. Each row holds the index of its key."""
    made = []
    for index, rows in enumerate(np.array_split(np.arange(len(keys)), count)):
        writer = RunWriter(spill)
        made += [*writer.add("ab"[index % 2], pa.table({KEY: keys[rows], "row": rows})), *writer.flush()]
    return [run for run, _ in made]


def rows_of(bucket):
    return sorted(row for run in bucket.runs for row in run.block.load()["row"].to_pylist())


def expected_buckets(keys, bounds):
    places = np.searchsorted(bounds, keys, side="right")
    return [(index, np.flatnonzero(places == index).tolist()) for index in np.unique(places).tolist()]
