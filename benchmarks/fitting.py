#!/usr/bin/env python3
"""A click log with 13 medians and z-scores and 26 vocabularies, checked against NumPy and Arrow in memory."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from measure import SCRATCH, fresh, make_inputs, print_header, print_row, time_workload
from pyarrow import csv

from recordmill.loaders import open_dataset

COUNTS, CATEGORIES = [f"I{k}" for k in range(1, 14)], [f"C{k}" for k in range(1, 27)]


def z_scores(column: pa.ChunkedArray) -> np.ndarray:
    values = column.cast(pa.float64()).to_numpy()
    values = np.log1p(np.maximum(np.where(np.isnan(values), np.nanmedian(values), values), 0))
    return ((values - values.mean()) / values.std()).astype(np.float32)


def category_ids(column: pa.ChunkedArray) -> np.ndarray:
    """Padding is 0 and unknown is 1. The values seen twice or more follow, commonest first and ties in byte order."""
    counts = pa.Table.from_struct_array(pc.value_counts(column)).filter(pc.field("counts") >= 2)
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"].combine_chunks()
    return pc.add(pc.index_in(column, ranked), 2).fill_null(1).to_numpy()


def differing_features(inputs: Path, output: Path) -> list[str]:
    names = csv.ReadOptions(column_names=["label", *COUNTS, *CATEGORIES])
    options = csv.ParseOptions(delimiter="\t"), csv.ConvertOptions(column_types=dict.fromkeys(CATEGORIES, pa.string()))
    table = pa.concat_tables(csv.read_csv(path, names, *options) for path in sorted(inputs.iterdir()))
    expected = {name: z_scores(table[name]) for name in COUNTS} | {"label": table["label"].to_numpy()}
    expected |= {name: category_ids(table[name]) for name in CATEGORIES}
    stored = pa.Table.from_batches(open_dataset(output).arrow_batches(batch_size=65536))
    return [name for name, values in expected.items() if not np.array_equal(stored[name].to_numpy(), values)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    options = parser.parse_args()
    inputs, output = make_inputs(options.scratch, "clicks", options.scale), options.scratch / "output"
    time_workload("clicks", inputs, output, "--limit", 1000)  # Warms the kernel cache.
    cost = time_workload("clicks", inputs, output, repeats=options.repeats)
    different = differing_features(inputs, output)
    fresh(output)
    print_header("Workload", "recordmill", "Peak memory", "Records")
    print_row("clicks", f"{cost.seconds:.1f} s", f"{cost.mebibytes:,.0f} MiB", "DIFFERENT" if different else "equal")
    if different:
        sys.exit(f"these features differ from NumPy's: {', '.join(different)}")


if __name__ == "__main__":
    main()
