#!/usr/bin/env python3
"""The readers beside a hand-written `parse_single_example` map, on a built `table` dataset."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from recordmill.loaders import open_dataset

TARGET = 3
FEATURES = {
    **{f"i{index}": tf.io.FixedLenFeature([], tf.int64) for index in range(8)},
    **{f"f{index}": tf.io.FixedLenFeature([], tf.float32) for index in range(7)},
    "f7": tf.io.FixedLenFeature([], tf.float32, math.nan),
    **{f"s{index}": tf.io.FixedLenFeature([], tf.string) for index in range(4)},
}


def by_hand(files: list[str], batch_size: int) -> tf.data.Dataset:
    """The usual reader, at its best: parallel and prefetched."""
    records = tf.data.TFRecordDataset(files)
    parsed = records.map(lambda record: tf.io.parse_single_example(record, FEATURES), tf.data.AUTOTUNE)
    return parsed.batch(batch_size).prefetch(tf.data.AUTOTUNE)


def one_pass(make: Callable[[], Iterable[Any]], records: int) -> float:
    started = time.perf_counter()
    seen = sum(len(batch["i0"]) for batch in make())
    if seen != records:
        raise SystemExit(f"read {seen:,} of {records:,} records")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the output of `recordmill build benchmarks/workloads/table.yaml`")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    dataset, size = open_dataset(arguments.dataset), arguments.batch_size
    records = dataset.splits["train"]
    readers = {
        "parse_single_example": lambda: by_hand(dataset.files(), size),
        "tf_dataset": lambda: dataset.tf_dataset("train", size),
        "numpy_batches": lambda: dataset.numpy_batches("train", size),
        "arrow_batches": lambda: dataset.arrow_batches("train", size),
    }
    theirs, ours = (readers[name]().take(20).as_numpy_iterator() for name in ("parse_single_example", "tf_dataset"))
    np.testing.assert_equal(list(ours), list(theirs))

    print(f"{records:,} records in batches of {size}; the median of {arguments.runs} passes")
    seconds = {}
    for name, make in readers.items():
        seconds[name] = statistics.median(one_pass(make, records) for _ in range(arguments.runs))
        print(f"{name:22}{seconds[name]:8.2f} s{records / seconds[name]:12,.0f} records/s", flush=True)
    ratio = seconds["parse_single_example"] / seconds["tf_dataset"]
    print(f"tf_dataset is {ratio:.1f} times as fast as the hand-written map (target: {TARGET})")


if __name__ == "__main__":
    main()
