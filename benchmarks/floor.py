#!/usr/bin/env python3
"""The limit to aim at: parse the input once on every core, write as many bytes as the output holds, do nothing else.

floor.py WORKLOAD INPUT_DIR OUT_DIR OUTPUT_BYTES
"""

import pickle
import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

BLOCK = 4 << 20


def parse_and_write(workload, out, size, path):
    if workload == "bert":
        with path.open("rb") as file:
            for _ in range(4):
                pickle.load(file)
    else:
        tabs = path.suffix == ".tsv"
        options = csv.ReadOptions(use_threads=False, block_size=BLOCK, autogenerate_column_names=tabs)
        for batch in csv.open_csv(path, options, csv.ParseOptions(delimiter="\t" if tabs else ",")):
            if workload == "captions":
                pc.split_pattern(batch[2], "\x01").cast(pa.list_(pa.float32()))
    block = bytes(BLOCK)
    with (out / path.name).open("wb") as file:
        for start in range(0, size, BLOCK):
            file.write(block[: size - start])


if __name__ == "__main__":
    workload, source, out, size = sys.argv[1:]
    paths = sorted(Path(source).iterdir())
    Path(out).mkdir(parents=True, exist_ok=True)
    with Pool() as pool:
        pool.map(partial(parse_and_write, workload, Path(out), int(size) // len(paths)), paths, chunksize=1)
