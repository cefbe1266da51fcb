#!/usr/bin/env python3
"""How many times as long a shuffled pass takes as a plain one, for each reader and for records of several sizes."""

import argparse
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from measure import SCRATCH, fresh, make_inputs, print_header, print_row, time_workload

from recordmill.loaders import open_dataset

BATCH_SIZES = {"table": 1024, "pairs": 1024, "ratings": 256, "captions": 256}
READERS = ("arrow_batches", "numpy_batches", "tf_dataset")


def one_pass(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BATCH_SIZES, default=BATCH_SIZES)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=READERS)
    parser.add_argument("--shuffle-buffer", type=int, help="by default that of the readers")
    parser.add_argument("--scale", type=float, default=0.5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    options = parser.parse_args()
    output, orders = options.scratch / "output", ({}, {"shuffle": True, "shuffle_buffer": options.shuffle_buffer})
    print_header("Workload", "Records", "Reader", "Plain", "Shuffled", "Ratio")
    for name in options.only:
        time_workload(name, make_inputs(options.scratch, name, options.scale), output)
        dataset = open_dataset(output)
        records = f"{dataset.splits['train']:,}"
        for reader in options.readers:
            read = getattr(dataset, reader)
            rounds = [
                [one_pass(read("train", BATCH_SIZES[name], **order)) for order in orders]
                for _ in range(options.repeats)
            ]
            plain, shuffled = map(statistics.median, zip(*rounds, strict=True))
            print_row(name, records, reader, f"{plain:.2f} s", f"{shuffled:.2f} s", f"{shuffled / plain:.2f}×")
    fresh(output)


if __name__ == "__main__":
    main()
