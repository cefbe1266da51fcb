#!/usr/bin/env python3
"""What a second process gains on this machine when the two share nothing, to compare with a second worker's gain."""

import argparse
import os
import statistics
import time
import zlib
from collections.abc import Callable
from multiprocessing import Process
from pathlib import Path

import numpy as np
from measure import SCRATCH, fresh, print_header, print_row

BLOCK = np.random.default_rng(0).integers(0, 20, 8 << 20, np.uint8).tobytes()
COMPUTED_BYTES = 1400 << 10
"""Compressing this much takes about as long as `table` needs to make a block of records."""


def compute(folder: Path, blocks: int) -> None:
    for _ in range(blocks):
        zlib.compress(BLOCK[:COMPUTED_BYTES], 1)


def spill(folder: Path, blocks: int) -> None:
    for index in range(blocks):
        (folder / str(index)).write_bytes(BLOCK)


def build(folder: Path, blocks: int) -> None:
    """Compute and spill blocks, and then copy them into one file and flush it, as a build does."""
    for index in range(blocks):
        compute(folder, 1)
        (folder / str(index)).write_bytes(BLOCK)
    with (folder / "shard").open("wb", buffering=0) as shard:
        for index in range(blocks):
            with (folder / str(index)).open("rb") as block:
                os.sendfile(shard.fileno(), block.fileno(), 0, len(BLOCK))
            (folder / str(index)).unlink()
            os.posix_fadvise(shard.fileno(), index * len(BLOCK), len(BLOCK), os.POSIX_FADV_DONTNEED)
        os.fsync(shard.fileno())


def run(work: Callable[[Path, int], None], output: Path, blocks: int, count: int) -> float:
    """Return the seconds that `count` processes take for equal shares of the work."""
    folders = [fresh(output) / str(index) for index in range(count)]
    for folder in folders:
        folder.mkdir(parents=True)
    time.sleep(2)  # A build's start-up takes as long, and a virtual machine may give up its free pages meanwhile.
    processes, started = [Process(target=work, args=(each, blocks // count)) for each in folders], time.perf_counter()
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise SystemExit(f"{work.__name__} failed")
    return time.perf_counter() - started


def main() -> None:
    parts = {part.__name__: part for part in (compute, spill, build)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--gigabytes", type=float, default=6.6, help="the default is `table` at ten times its size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    options = parser.parse_args()
    output, blocks = options.scratch / "output", round(options.gigabytes * 1e9 / len(BLOCK))
    print_header("Work", "One process", "Two", "Gain, of the medians")
    for name in options.only:
        rounds = [[run(parts[name], output, blocks, count) for count in (1, 2)] for _ in range(options.repeats)]
        one, two = zip(*rounds, strict=True)
        times = (", ".join(f"{seconds:.1f} s" for seconds in runs) for runs in (one, two))
        print_row(name, *times, f"{statistics.median(one) / statistics.median(two):.2f}×")
    fresh(output)


if __name__ == "__main__":
    main()
