"""Small inputs and specs for the tests of the steps."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from support.direct import convert
from support.specs import csv_source

TABLE = "n,word,tags,Body Mass (g)\n1,a,x|y,10\n2,b,,20\n3,oops,z,30\n"
SIZES = {"a": 3000, "b": 300, "c": 12}


def run(mill, steps, features, content=TABLE, source=(), **more):
    mill.write("in.csv", content)
    defaults = {"types": {"n": "int64"}, "lists": {"tags": "|"}} if content is TABLE else {}
    source = {"format": "csv", "path": "in.csv", **defaults, **dict(source)}
    return convert(mill, {"source": source, "steps": steps, "features": features, **more})


def events(count=400):
    rng = random.Random(1)
    rows = [(f"u{int(rng.paretovariate(0.6)) % 40}", rng.randrange(12), n) for n in range(count)]
    return rows, "user,time,item\n" + "".join(f"{user},{time},{item}\n" for user, time, item in rows)


def parquet_files(mill, *columns):
    for index, column in enumerate(columns):
        pq.write_table(pa.table({"k": column, "n": range(len(column))}), mill.folder / f"{index}.parquet")
    return {"format": "parquet", "path": "*.parquet"}


def by_split(outcome):
    return [sorted(n for record in records for n in record["n"]) for records in outcome.splits.values()]


def labelled(mill):
    labels = [label for label, size in SIZES.items() for _ in range(size)]
    random.Random(0).shuffle(labels)
    return csv_source(mill, "n,label", list(enumerate(labels)), types={"n": "int64"})
