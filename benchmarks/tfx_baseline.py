#!/usr/bin/env python3
"""The fastest peer found: pyarrow parsing into tfx-bsl's C++ Example encoder, one process per core.

It writes no statistics, does not shuffle, and cannot write SequenceExample, so it covers three workloads.
Run it in an environment of its own: pip install tfx-bsl==1.21.0 tensorflow==2.21.0

    tfx_baseline.py {pairs,table,bert} INPUT_DIR OUT_DIR
"""

import pickle
import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from pyarrow import csv
from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

BLOCK = 8 << 20


def read_pairs(path):
    options = csv.ReadOptions(column_names=["input_text", "text"], block_size=BLOCK)
    return csv.open_csv(path, options, csv.ParseOptions(delimiter="\t", quote_char=False))


def total(counts):
    return (
        pa.concat_tables(counts).group_by("values").aggregate([("counts", "sum")]).rename_columns(["values", "counts"])
    )


def count_words(path):
    columns = (column for batch in read_pairs(path) for column in batch.columns)
    return total(pa.Table.from_struct_array(pc.value_counts(pc.ascii_split_whitespace(c).values)) for c in columns)


def pairs(path, vocab):
    for batch in read_pairs(path):
        features = {}
        for name, longest in (("input_text", 30), ("text", 20)):
            words = pc.list_slice(pc.ascii_split_whitespace(batch[name]), 0, longest)
            ids = pc.add(pc.index_in(words.values, vocab).cast(pa.int64()), 2).fill_null(1)
            features |= {name: pa.ListArray.from_arrays(words.offsets, ids), f"{name}_str": batch[name]}
        yield features


def table(path, vocab):
    for batch in csv.open_csv(path, csv.ReadOptions(block_size=BLOCK)):
        yield dict(zip(batch.schema.names, batch.columns))


def bert(path, vocab):
    with path.open("rb") as file:
        columns = [pickle.load(file) for _ in range(4)]
    for start in range(0, len(columns[0]), 20_000):
        yield {f"feature{k}": pa.array(column[start : start + 20_000]) for k, column in enumerate(columns)}


def as_feature(array):
    if pa.types.is_list(array.type):
        return array.cast(pa.large_list(pa.int64()))
    kind = {pa.float64(): pa.float32(), pa.string(): pa.large_binary()}.get(array.type, array.type)
    offsets = np.concatenate([[0], np.cumsum(array.is_valid().to_numpy(zero_copy_only=False))])
    return pa.LargeListArray.from_arrays(offsets, array.drop_null().cast(kind))


def write(convert, vocab, out, path):
    encoder = RecordBatchToExamplesEncoder()
    with tf.io.TFRecordWriter(str(out / f"{path.stem}.tfrecord")) as writer:
        for features in convert(path, vocab):
            for record in encoder.encode(pa.record_batch({k: as_feature(v) for k, v in features.items()})):
                writer.write(record)


def main(workload, source, out):
    Path(out).mkdir(parents=True, exist_ok=True)
    paths, vocab = sorted(Path(source).iterdir()), None
    with Pool() as pool:
        if workload == "pairs":
            ranked = total(pool.map(count_words, paths)).sort_by([("counts", "descending"), ("values", "ascending")])
            vocab = ranked["values"].combine_chunks()[:50_000]
        pool.map(partial(write, globals()[workload], vocab, Path(out)), paths, chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
