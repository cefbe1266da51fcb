"""Assigning rows to splits."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.specs import HALVES, csv_source
from support.steps import by_split, events, parquet_files, run


def split_of(outcome, name):
    return {record[name][0]: split for split, records in outcome.splits.items() for record in records}


def test_a_split_depends_on_the_seed_and_the_key_alone(mill):
    def splits(count, **more):
        content = "n,copy\n" + "".join(f"{n},{count}\n" for n in range(count))
        options = {"splits": {"fractions": {"train": 0.8, "test": 0.2, "none": 0}, "key": "n"}, **more}
        return split_of(run(mill, [], {"n": "int64"}, content, **options), "n")

    few, many = splits(100), splits(3000)
    assert few == {n: many[n] for n in few} != splits(100, seed=1)
    assert np.mean([split == "test" for split in many.values()]) == pytest.approx(0.2, abs=0.03)
    assert "none" not in many.values()
    assert [n for n in range(40) if few[n] == "test"] == [23], "a release must not move old rows"


@pytest.mark.parametrize("key", [{}, {"key": ["id", "price"]}])
def test_giving_a_column_a_type_moves_no_row(mill, key):
    content = "n,id,price\n" + "".join(f"{n},{'NA' if n == 3 else f'00{n}'},{n}.10\n" for n in range(60))
    splits = {"fractions": {"train": 0.5, "test": 0.5}, **key}
    typed = {"n": "int64", "id": {"type": "int64", "optional": True}, "price": "float32"}
    before, after = (split_of(run(mill, [], each, content, splits=splits), "n") for each in ({"n": "int64"}, typed))
    assert before == after


def test_a_file_cannot_be_in_two_splits(mill):
    with pytest.raises(SpecError, match=r"in.csv is in both the splits train and test"):
        run(mill, [], {"n": "int64"}, source={"path": {"train": "*.csv", "test": "in.csv"}})


def test_exploded_rows_and_groups_stay_together(mill):
    rows, content = events()
    halves = {"splits": {"fractions": {"train": 0.5, "test": 0.5}}}
    exploded = run(mill, [{"derive": {"k": "[1, 2]"}}, {"explode": "k"}], {"item": "int64"}, content, **halves)
    assert sorted(record["item"][0] for record in exploded.splits["test"])[::2] == [
        item for item, split in split_of(exploded, "item").items() if split == "test"
    ]
    grouped = run(mill, [{"group": {"by": "user"}}], {"user": "string"}, content, **halves)
    assert len(grouped.splits["train"]) + len(grouped.splits["test"]) == len({row[0] for row in rows})
    assert grouped.splits["train"]
    assert grouped.splits["test"]


def test_splits_by_a_derived_column_come_before_dedupe(mill):
    steps = [{"derive": {"part": "['old', 'new', 'later'][n]", "same": "1"}}, {"dedupe": "same"}]
    outcome = run(mill, steps, {"n": "int64"}, splits={"column": "part", "names": ["old", "new"]})
    assert (split_of(outcome, "n"), outcome.reasons) == ({2: "new"}, [(4, "unknown_split")])


@pytest.mark.parametrize(
    ("nested", "held_out"), [(False, [4, 5, 6, 7, 9, 11, 12]), (True, [2, 3, 5, 6, 8, 10, 11, 12, 14, 15, 16])]
)
def test_a_whole_row_with_a_decimal_keeps_the_split_that_earlier_releases_gave_it(mill, nested, held_out):
    values = [Decimal(n) / 10 for n in range(1, 17)]
    table = pa.table({"n": range(1, 17), "x": [{"a": x, "b": "1"} for x in values] if nested else values})
    pq.write_table(table, mill.folder / "in.parquet")
    spec = {"source": {"format": "parquet", "path": "in.parquet"}, "features": {"n": "int64"}, "splits": HALVES}
    assert by_split(convert(mill, spec))[1] == held_out


def test_one_instant_has_one_split_in_every_partition(mill):
    csv_source(mill, "day", [[f"2024-01-{day:02}"] for day in range(1, 31)], "a.csv")
    csv_source(mill, "day", [[f"2024-01-{day:02}T01:00+01:00"] for day in range(1, 31)], "b.csv")
    source = {"format": "csv", "path": "*.csv", "types": {"day": "timestamp"}}
    spec = {"source": source, "features": {"day": "int64"}, "splits": {**HALVES, "key": "day"}}
    built = mill.build(spec | {"output": {"incremental": "file"}})
    train, test = ({day for [day] in built.column("day", split)} for split in ("train", "test"))
    assert (len(train | test), train & test) == (30, set())


@pytest.mark.parametrize("key", [None, "k"])
def test_a_uuid_has_the_split_of_its_text(mill, key):
    ids = [uuid.UUID(int=n * 7**40) for n in range(40)]
    stored = parquet_files(mill, pa.array([each.bytes for each in ids], pa.uuid()))
    spelled = csv_source(mill, "k,n", zip(ids, range(40), strict=True))
    spec = {"features": {"n": "int64"}, "splits": {**HALVES, "key": key}}
    assert by_split(convert(mill, spec | {"source": stored})) == by_split(convert(mill, spec | {"source": spelled}))
