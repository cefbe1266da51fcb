"""Several workers share one compressed file, with the same result as one worker."""

import csv
import gzip
import io
import json
import random

import pytest
import zstandard

from recordmill.transforms.sources import tasks

COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress}


@pytest.fixture
def stripes(monkeypatch, tiny_pieces):
    """The number of read tasks of each pass."""
    counts = []

    def counting(*arguments):
        striped = tasks.stripe_large_files(*arguments)
        counts.append(len(striped))
        return striped

    monkeypatch.setattr("recordmill.transforms.engine.sources.stripe_large_files", counting)
    return counts


def random_rows():
    rng = random.Random(0)
    texts = ["".join(rng.choices('abcdef ,"\né', k=rng.randrange(1, 40))) + "z" for _ in range(400)]
    return [(text, "bad" if index % 37 == 5 else index) for index, text in enumerate(texts)]


def written(rows, format):
    if format == "jsonl":
        return "".join(json.dumps({"text": text, "n": number}) + "\n" for text, number in rows)
    file = io.StringIO()
    csv.writer(file).writerows([("text", "n"), *rows])
    return file.getvalue()


@pytest.mark.parametrize(("format", "suffix"), [("csv", "gz"), ("jsonl", "zst")])
def test_every_row_keeps_its_position(mill, stripes, format, suffix):
    rows = random_rows()
    mill.write(f"in.{format}.{suffix}", COMPRESS[suffix](written(rows, format).encode()))
    spec = {
        "source": {"format": format, "path": f"in.{format}.{suffix}", "types": {"n": "int64"}},
        "features": {"text": "string", "n": "int64", "_line": "int64"},
        "checks": {"max_rejected": 100},
    }
    if format == "csv":
        spec["source"]["quoted"] = True  # Some of the random cells look like two whole rows.
    alone, shared = mill.build(spec), mill.build(spec, workers=3)
    assert stripes == [1, 3]
    assert [(record["text"][0].decode(), *record["n"]) for record in shared.records()] == [
        row for row in rows if row[1] != "bad"
    ]
    assert (shared.content(), shared.rejects) == (alone.content(), alone.rejects)


def test_documents_are_read_by_one_worker(mill, stripes):
    documents = [[text.replace("\n", ""), str(number)] for text, number in random_rows()]
    mill.write("in.txt.gz", gzip.compress("\n\n".join(map("\n".join, documents)).encode()))
    spec = {
        "source": {"format": "lines", "path": "in.txt.gz", "documents": "blank_line"},
        "features": {"text": {"type": "string", "shape": [-1]}},
    }
    assert mill.build(spec, workers=3).column("text") == [[line.encode() for line in each] for each in documents]
    assert stripes == [1]
