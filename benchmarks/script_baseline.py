#!/usr/bin/env python3
"""The hand-written conversion that the product replaces: one process per core, one proto per row.

It is the speed baseline, and its records are the right answer for each workload.

    script_baseline.py WORKLOAD INPUT_DIR OUT_DIR

Vocabulary: <pad> is 0, <unk> is 1, then the 50,000 commonest words, ties in UTF-8 byte order.
"""

import csv
import pickle
import sys
from collections import Counter, defaultdict
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import tensorflow as tf

train = tf.train


def ints(values):
    return train.Feature(int64_list=train.Int64List(value=values))


def floats(values):
    return train.Feature(float_list=train.FloatList(value=values))


def text(value):
    return train.Feature(bytes_list=train.BytesList(value=[value.encode()]))


def example(features):
    return train.Example(features=train.Features(feature=features))


def sequence_example(context, steps):
    lists = {name: train.FeatureList(feature=features) for name, features in steps.items()}
    return train.SequenceExample(
        context=train.Features(feature=context), feature_lists=train.FeatureLists(feature_list=lists)
    )


def fields(path):
    with path.open(encoding="utf-8") as file:
        for line in file:
            yield line.rstrip("\n").split("\t")


def count_words(workload, path):
    counts = Counter()
    for row in fields(path):
        for sentence in row if workload == "pairs" else row[1].split("\x01"):
            counts.update(sentence.split())
    return counts


def pairs(path, vocab):
    for source, target in fields(path):
        yield example(
            {
                "input_text_str": text(source),
                "input_text": ints([vocab.get(word, 1) for word in source.split()][:30]),
                "text_str": text(target),
                "text": ints([vocab.get(word, 1) for word in target.split()][:20]),
            }
        )


def captions(path, vocab):
    for name, sentences, vector in fields(path):
        feature = floats([float(value) for value in vector.split("\x01")])
        for sentence in sentences.split("\x01"):
            yield sequence_example(
                {"image_name": text(name), "image_feature": feature, "text_str": text(sentence)},
                {"text": [ints([vocab.get(word, 1)]) for word in sentence.split()]},
            )


def table(path, vocab):
    make = {"i": lambda v: ints([int(v)]), "f": lambda v: floats([float(v)]), "s": text}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            yield example({name: make[name[0]](value) for name, value in row.items() if value})


def bert(path, vocab):
    with path.open("rb") as file:
        columns = [pickle.load(file) for _ in range(4)]
    for ids, label, boundary, mask in zip(*columns):
        yield example(
            {
                "feature0": ints(ids),
                "feature1": ints([label]),
                "feature2": ints([boundary]),
                "feature3": ints([mask]),
            }
        )


def read_ratings(path):
    users = defaultdict(list)
    with path.open(newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for user, movie, rating, time in rows:
            users[int(user)].append((int(time), int(movie), float(rating)))
    return users


def ratings(users, vocab):
    for user, events in users:
        events.sort(key=lambda event: event[0])
        yield sequence_example(
            {"user_id": ints([user])},
            {"movie_ids": [ints([e[1]]) for e in events], "ratings": [floats([e[2]]) for e in events]},
        )


def write(convert, vocab, out, numbered):
    index, work = numbered
    with tf.io.TFRecordWriter(str(out / f"part-{index:05}.tfrecord")) as writer:
        for record in convert(work, vocab):
            writer.write(record.SerializeToString())


def main(workload, source, out):
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    work, vocab = sorted(Path(source).iterdir()), {}
    with Pool() as pool:
        if workload in ("pairs", "captions"):
            counts = sum(pool.map(partial(count_words, workload), work), Counter())
            top = sorted(counts, key=lambda word: (-counts[word], word.encode()))[:50_000]
            vocab = {word: index + 2 for index, word in enumerate(top)}
        if workload == "ratings":
            merged = defaultdict(list)
            for users in pool.imap(read_ratings, work):
                for user, events in users.items():
                    merged[user] += events
            items = list(merged.items())
            work = [items[index::4] for index in range(4)]
        pool.map(partial(write, globals()[workload], vocab, out), enumerate(work), chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
