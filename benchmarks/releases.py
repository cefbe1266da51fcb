#!/usr/bin/env python3
"""This checkout beside an earlier commit, on the five workloads. The two take turns, and must write the same shards."""

import argparse
import compileall
import hashlib
import subprocess
import sys
from pathlib import Path

from measure import HERE, SCRATCH, fresh, make_inputs, measure, median, print_header, print_row
from run import WORKLOADS

FIRST_RELEASE = "9ab9d31"
PACKAGES = ("schemas", "transforms", "pipeline", "loaders")


def unpacked(commit: str, scratch: Path) -> Path:
    """Return a folder from which Python imports that commit's recordmill."""
    package = scratch / commit / "recordmill"
    if not package.exists():
        archive = subprocess.run(
            ["git", "archive", commit, *PACKAGES], cwd=HERE.parent, capture_output=True, check=True
        )
        package.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", package], input=archive.stdout, check=True)
    return package.parent


def compare(name: str, sides: list[Path], options: argparse.Namespace) -> None:
    inputs, output = make_inputs(options.scratch, name), options.scratch / "output"
    command = sys.executable, "-P", "-m", "recordmill.pipeline", "build", HERE / "workloads" / f"{name}.yaml"
    costs, digests = {side: [] for side in sides}, set()
    for repeat in range(options.repeats + 1):
        for side in sides:
            flags = "--input", inputs / "*", "--output", fresh(output)
            cost = measure(*command, *flags, environment={"PYTHONPATH": str(side)})
            if repeat:
                costs[side].append(cost)
            else:  # The first run warms the kernel cache.
                shards = sorted(output.glob("*/*.tfrecord-*"))
                digests.add(tuple(hashlib.sha256(shard.read_bytes()).digest() for shard in shards))
    fresh(output)
    if len(digests) > 1:
        sys.exit(f"the shards of {name} differ")
    old, new = (median(costs[side]) for side in sides)
    times = (f"{cost.seconds:.1f} s ({cost.cpu_seconds:.1f} s of CPU)" for cost in (old, new))
    print_row(name, *times, f"{old.seconds / new.seconds:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5, help="runs of each side; the median counts")
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    options = parser.parse_args()
    sides = [unpacked(options.commit, options.scratch), HERE.parent]
    for side in sides:
        for package in PACKAGES:
            compileall.compile_dir(side / "recordmill" / package, quiet=1)
    print_header("Workload", options.commit, "This checkout", "Speed-up")
    for name in options.only:
        compare(name, sides, options)


if __name__ == "__main__":
    main()
