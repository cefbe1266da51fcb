#!/usr/bin/env python3
"""Where one worker spends its time on `ratings`, at two sizes, and from that an estimate of the speed on many workers.

The build runs in this process, with a clock around each of Beam's stages and around the handling of each share.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from measure import HERE, SCRATCH, fresh, make_inputs, print_header, print_row

from recordmill.pipeline import build
from recordmill.pipeline.specs import resolve_spec
from recordmill.transforms.exchange.runs import FAN_OUT, Sample
from recordmill.transforms.exchange.spool import Block

READING, BUCKETS, WRITING, SHARES, SERIAL = "Reading", "Buckets", "Writing shards", "Shares", "Serial"
KINDS = {"/Survey": READING, "read (batches)": READING, "/Cut 0": SHARES, "Encode/": BUCKETS, "/Sort/": BUCKETS}
KINDS["WriteShards/Write"] = WRITING
"""What a stage is, by a part of the name of one of its transforms. The other stages run on one worker."""


def profile(inputs: Path, output: Path) -> Counter[str]:
    """Return the seconds of each kind of work, and the numbers of `bytes`, `buckets` and `shares`."""
    found: Counter[str] = Counter(bytes=sum(path.stat().st_size for path in inputs.iterdir()))
    execute, load, bounds = FnApiRunner._execute_bundle, Block.load, Sample.bounds

    def timed_stage(runner, context, manager, bundle):
        names, started = " ".join(each.unique_name for each in manager.stage.transforms), time.perf_counter()
        kind, in_shares = next((kind for name, kind in KINDS.items() if name in names), SERIAL), found[SHARES]
        result = execute(runner, context, manager, bundle)
        found[kind] += time.perf_counter() - started - (found[SHARES] - in_shares)
        return result

    def timed_load(block):
        started, table = time.perf_counter(), load(block)
        if not block.alone:
            found.update({SHARES: time.perf_counter() - started, "shares": 1})
        return table

    def counted_bounds(sample):
        chosen = bounds(sample)
        found["buckets"] += len(chosen) + 1 if len(sample.keys) else 0
        return chosen

    spec = resolve_spec(HERE / "workloads" / "ratings.yaml", settings=[f"source.path={inputs / '*'}"])
    with (
        patch.object(FnApiRunner, "_execute_bundle", timed_stage),
        patch.object(Block, "load", timed_load),
        patch.object(Sample, "bounds", counted_bounds),
    ):
        started = time.perf_counter()
        build(spec, fresh(output), workers=1)
        found[SERIAL] = time.perf_counter() - started - sum(found[kind] for kind in (READING, BUCKETS, WRITING, SHARES))
    fresh(output)
    return found


def estimate(small: Counter[str], large: Counter[str], size: float, workers: int) -> float:
    """Return the seconds for `size` bytes, if a worker is as fast as this one and moving data between them is free."""
    growth = size / large["bytes"]
    serial_for_a_byte = max(large[SERIAL] - small[SERIAL], 0) / (large["bytes"] - small["bytes"])
    # Each of the two exchanges cuts each run into a share for each bucket, up to FAN_OUT.
    buckets = large["buckets"] / 2
    shares = large[SHARES] * growth * min(buckets * growth, FAN_OUT) / buckets
    everywhere = (large[READING] + large[WRITING]) * growth / workers
    by_bucket = (large[BUCKETS] * growth + shares) / min(workers, buckets * growth, FAN_OUT)
    return small[SERIAL] + serial_for_a_byte * size + everywhere + by_bucket


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    scratch = parser.parse_args().scratch
    # The first build warms the caches.
    _, small, large = (profile(make_inputs(scratch, "ratings", scale), scratch / "output") for scale in (1, 1, 10))
    kinds = SERIAL, READING, BUCKETS, SHARES, WRITING
    print_header("Input", *kinds, "A bucket", "A share")
    for found in (small, large):
        total = sum(found[kind] for kind in kinds)
        print_row(
            f"{found['bytes'] / 1e6:,.0f} MB",
            *(f"{found[kind]:.1f} s, {found[kind] / total:.0%}" for kind in kinds),
            f"{found[BUCKETS] / found['buckets']:.2f} s for each of {found['buckets']:,}",
            f"{1000 * found[SHARES] / found['shares']:.2f} ms for each of {found['shares']:,}",
        )
    print()
    print_header("Estimate for", "1 worker", "64 workers", "1,000 workers")
    for size in (10e9, 1e12):
        one, *many = (estimate(small, large, size, workers) for workers in (1, 64, 1000))
        print_row(f"{size / 1e9:,.0f} GB", f"{one:,.0f} s", *(f"{each:,.0f} s, {one / each:.0f}×" for each in many))


if __name__ == "__main__":
    main()
