#!/usr/bin/env python3
"""The fastest that a skilled user can assemble from libraries, on every core. Its records are the right answer.

It holds everything in memory, and writes no statistics. It runs in the environment that peers.py makes.

recipes_baseline.py {corpus,near,clicks} INPUTS OUT_DIR
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from pyarrow import csv, json
from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

LENGTH, END = 1024, 50256
COUNTS, CATEGORIES = [f"I{k}" for k in range(1, 14)], [f"C{k}" for k in range(1, 27)]


def write(path, features):
    """`features` maps a name to an array with a row for each record."""
    encoder, rows = RecordBatchToExamplesEncoder(), len(next(iter(features.values())))
    with tf.io.TFRecordWriter(str(path)) as writer:
        for start in range(0, rows, 4096):
            batch = {}
            for name, values in features.items():
                part = values[start : start + 4096]
                flat = part.ravel().astype(np.float32 if part.dtype.kind == "f" else np.int64)
                batch[name] = pa.LargeListArray.from_arrays(np.arange(len(part) + 1) * part[0].size, flat)
            for record in encoder.encode(pa.record_batch(batch)):
                writer.write(record)


def token_stream(path):
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer, pieces = tokenizers.Tokenizer.from_file(str(path.parents[1] / "gpt2.json")).compile(), []
    end = np.array([END], np.uint32)
    for batch in json.open_json(path):
        for encoding in tokenizer.encode_batch(batch["text"].to_pylist(), add_special_tokens=False):
            pieces += [np.from_dlpack(encoding.ids_dlpack), end]
    return np.concatenate(pieces).astype(np.uint16)


def corpus(pool, inputs):
    ids = np.concatenate(pool.map(token_stream, sorted((inputs / "corpus").iterdir()), chunksize=1))
    return {"input_ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}


def signatures(path):
    import rensa

    find, ids, rows = re.compile(r"\w+").findall, [], []
    for batch in json.open_json(path):
        texts = (find(text.lower()) for text in batch["text"].to_pylist())
        shingles = [list(map(" ".join, zip(w, w[1:], w[2:], w[3:], w[4:]))) for w in texts]
        rows.append(np.array(rensa.RMinHash.digest_matrix_from_token_sets(shingles, 112, 1).to_rows(), np.uint32))
        ids.append(batch["id"].to_numpy())
    return np.concatenate(ids), np.concatenate(rows)


def near(pool, inputs):
    """14 bands of 8 hashes. A row goes if it shares a band with an earlier one."""
    ids, hashes = map(np.concatenate, zip(*pool.map(signatures, sorted((inputs / "corpus").iterdir()), chunksize=1)))
    keep = np.ones(len(ids), bool)
    for band in np.split(hashes, 14, axis=1):
        _, first, group = np.unique(np.ascontiguousarray(band).view("V32"), return_index=True, return_inverse=True)
        keep &= first[group.ravel()] == np.arange(len(ids))
    return {"id": ids[keep]}


def category_ids(column):
    """<pad> is 0, <unk> is 1, then the values seen twice or more, commonest first and ties in byte order."""
    counts = pa.Table.from_struct_array(pc.value_counts(column)).filter(pc.field("counts") >= 2)
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"].combine_chunks()
    return pc.add(pc.index_in(column, ranked), 2).fill_null(1).to_numpy()


def z_scores(column):
    values = column.cast(pa.float64()).to_numpy()
    values = np.log1p(np.maximum(np.where(np.isnan(values), np.nanmedian(values), values), 0))
    return ((values - values.mean()) / values.std()).astype(np.float32)


def clicks(pool, inputs):
    names = csv.ReadOptions(column_names=["label", *COUNTS, *CATEGORIES])
    types = csv.ConvertOptions(column_types=dict.fromkeys(CATEGORIES, pa.string()))
    paths = sorted((inputs / "clicks").iterdir())
    table = pa.concat_tables(csv.read_csv(path, names, csv.ParseOptions(delimiter="\t"), types) for path in paths)
    with ThreadPoolExecutor(2) as threads:
        values = [*threads.map(z_scores, table.select(COUNTS)), *threads.map(category_ids, table.select(CATEGORIES))]
    return {"label": table["label"].to_numpy(), **dict(zip(COUNTS + CATEGORIES, values))}


WORKLOADS = {"corpus": corpus, "near": near, "clicks": clicks}


def main(workload, inputs, out):
    Path(out).mkdir(parents=True, exist_ok=True)
    with Pool() as pool:
        features = WORKLOADS[workload](pool, Path(inputs))
        parts = [{name: np.array_split(values, 4)[part] for name, values in features.items()} for part in range(4)]
        pool.starmap(write, [(Path(out) / f"part-{index:05}.tfrecord", part) for index, part in enumerate(parts)], 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
