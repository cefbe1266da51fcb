#!/usr/bin/env python3
"""This checkout beside an earlier commit, on the workloads and recipes. They take turns, and must write equal bytes."""

import argparse
import compileall
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from measure import HERE, SCRATCH, fresh, make_inputs, measure, median, print_header, print_row
from recipes import INPUTS
from run import WORKLOADS

LAST_RELEASE = "85bdc86"
NAMES = [*WORKLOADS, *INPUTS]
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
    inputs, output = make_inputs(options.scratch, INPUTS.get(name, name)), options.scratch / "output"
    spec = HERE / "workloads" / f"{name}.yaml"
    # A recipe's paths start from its own folder.
    source = [shutil.copy(spec, inputs.parent)] if name in INPUTS else [spec, "--input", inputs / "*"]
    command = sys.executable, "-P", "-m", "recordmill.pipeline", "build", *source
    costs, digests = {side: [] for side in sides}, set()
    for repeat in range(options.repeats + 1):
        for side in sides:
            cost = measure(*command, "--output", fresh(output), environment={"PYTHONPATH": str(side)})
            if repeat:
                costs[side].append(cost)
            else:  # The first run warms the kernel cache.
                shards = sorted(output.glob("*/*.tfrecord-*"))
                digests.add(tuple(hashlib.sha256(shard.read_bytes()).digest() for shard in shards))
    fresh(output)
    if len(digests) > 1:
        sys.exit(f"the shards of {name} differ")
    old, new = (median(costs[side]) for side in sides)
    times = (
        f"{cost.seconds:.2f} s ({cost.cpu_seconds:.1f} s of CPU, {cost.mebibytes:,.0f} MiB)" for cost in (old, new)
    )
    print_row(name, *times, f"{old.seconds / new.seconds:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=LAST_RELEASE)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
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
