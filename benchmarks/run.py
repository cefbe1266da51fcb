#!/usr/bin/env python3
"""recordmill beside a hand-written script, tfx-bsl and the floor, on five workloads, with equal records."""

import argparse
import hashlib
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing import Pool
from pathlib import Path

from measure import HERE, SCRATCH, fresh, make_inputs, measure, median, print_header, print_row, time_workload

WORKLOADS = ("pairs", "table", "bert", "ratings", "captions")
TFX_WORKLOADS = WORKLOADS[:3]


def tfx_python(scratch: Path) -> Path:
    """tfx-bsl pins other versions than recordmill, so it gets an environment of its own."""
    folder = scratch / "tfx"
    if not (folder / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = "tfx-bsl==1.21.0", "tensorflow==2.21.0"
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "done").touch()
    return folder / "bin" / "python"


def payloads(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while header := file.read(12):
            yield file.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4]


def digest_shard(path: Path) -> tuple[int, int]:
    """The number of records, and a sum of their hashes that ignores their order and the order of their features."""
    from tensorflow.core.example.example_pb2 import SequenceExample

    canonical = (SequenceExample.FromString(record).SerializeToString(deterministic=True) for record in payloads(path))
    hashes = [int.from_bytes(hashlib.blake2b(record, digest_size=16).digest()) for record in canonical]
    return len(hashes), sum(hashes)


def digest(shards: list[Path]) -> tuple[int, ...]:
    with Pool(initializer=quieten) as pool:
        return tuple(map(sum, zip(*pool.map(digest_shard, shards, chunksize=1), strict=True)))


def quieten() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # TensorFlow greets on import.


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
