#!/usr/bin/env python3
"""recordmill beside a hand-written script, tfx-bsl and the floor, on five workloads, with equal records."""

import argparse
import sys
from pathlib import Path

from measure import HERE, SCRATCH, fresh, make_inputs, measure, median, print_header, print_row, time_workload
from peers import digest, tfx_python

WORKLOADS = ("pairs", "table", "bert", "ratings", "captions")
TFX_WORKLOADS = WORKLOADS[:3]


def compare(name: str, options: argparse.Namespace) -> bool:
    scratch, repeats = options.scratch, options.repeats
    inputs, output = make_inputs(scratch, name, options.scale), scratch / "output"
    time_workload(name, inputs, output)  # Warms the kernel cache and the page cache.
    ours = time_workload(name, inputs, output, repeats=repeats)
    shards = sorted(output.glob("*/*.tfrecord-*"))
    size, records = sum(shard.stat().st_size for shard in shards), digest(shards)
    floor = median(
        [measure(sys.executable, HERE / "floor.py", name, inputs, fresh(output), size) for _ in range(repeats)]
    )
    tfx = "cannot"
    if name in TFX_WORKLOADS:
        seconds = measure(tfx_python(scratch), HERE / "tfx_baseline.py", name, inputs, fresh(output)).seconds
        tfx = f"{seconds:.1f} s, {seconds / ours.seconds:.1f}×"
    script = measure(sys.executable, HERE / "script_baseline.py", name, inputs, fresh(output)).seconds
    equal = digest(sorted(output.iterdir())) == records
    fresh(output)
    costs = f"{ours.seconds:.1f} s", f"{ours.mebibytes:,.0f} MiB", f"{script:.1f} s, {script / ours.seconds:.1f}×"
    print_row(name, *costs, tfx, f"{floor.seconds:.1f} s", f"{records[0]:,} {'equal' if equal else 'DIFFERENT'}")
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="runs of recordmill and the floor; the median counts")
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    options = parser.parse_args()
    print_header("Workload", "recordmill", "Peak memory", "Script", "tfx-bsl", "Floor", "Records")
    different = [name for name in options.only if not compare(name, options)]
    if different:
        sys.exit(f"the records differ from the script's: {', '.join(different)}")


if __name__ == "__main__":
    main()
