"""Helpers that keep the specs in tests short."""

import json

INTS = {"type": "int64", "shape": [-1]}
STRINGS = {"type": "string", "shape": [-1]}
HALVES = {"fractions": {"train": 0.5, "test": 0.5}}


def csv_source(mill, header, rows, name="in.csv", **options):
    """Write rows of plain values as a CSV file, and return its source."""
    mill.write(name, "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)]))
    return {"format": "csv", "path": name, **options}


def jsonl_source(mill, rows, name="in.jsonl", **options):
    mill.write(name, "".join(json.dumps(row) + "\n" for row in rows))
    return {"format": "jsonl", "path": name, **options}


def lookup(column, to, vocabulary, **options):
    return {"lookup": {"from": column, "to": to, "vocabulary": vocabulary, **options}}


def tokenize(column, to, vocabulary, **options):
    return {"tokenize": {"from": column, "to": to, "vocabulary": vocabulary, **options}}


def python_step(mill, body, name="step.py"):
    """Write a function of `batch` with this body, and return its step."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    mill.write(name, f"import pyarrow as pa\nimport pyarrow.compute as pc\n\ndef run(batch):\n{lines}")
    return {"python": f"{name}:run"}
