"""`join`, `group`, `dedupe` and the splits compare keys by value, and a missing key equals no other."""

import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import CheckError
from support.direct import convert
from support.specs import HALVES, INTS, csv_source, jsonl_source

KEYS = [-3, 0, *range(1, 39), 2**53 + 1, 2**53 + 2]
NUMBERS = [
    (pa.decimal128(18, 0), pa.decimal128(22, 2)),
    (pa.decimal128(22, 2), pa.int64()),
    (pa.int64(), pa.decimal128(38, 10)),
]


def parquet_files(mill, *columns):
    for index, column in enumerate(columns):
        pq.write_table(pa.table({"k": column, "n": range(len(column))}), mill.folder / f"{index}.parquet")
    return {"format": "parquet", "path": "*.parquet"}


def numbers(kind):
    return pa.array(map(Decimal, KEYS) if pa.types.is_decimal(kind) else KEYS, kind)


def by_split(outcome):
    return [sorted(n for record in records for n in record["n"]) for records in outcome.splits.values()]


@pytest.mark.parametrize("kinds", NUMBERS)
def test_a_number_is_one_key_whatever_its_type(mill, kinds):
    spec = {"source": parquet_files(mill, *map(numbers, kinds)), "features": {"n": "int64"}}
    every = list(range(len(KEYS)))
    assert mill.build(spec | {"steps": [{"dedupe": "k"}]}).column("n") == [[n] for n in every]
    grouped = convert(mill, spec | {"steps": [{"group": {"by": "k"}}], "features": {"n": INTS}})
    assert grouped.column("n") == [[n, n] for n in every]
    left, right = ({"format": "parquet", "path": f"{index}.parquet"} for index in range(2))
    steps = [{"join": {"source": right, "key": "k", "prefix": "r_"}}]
    assert convert(mill, {"source": left, "steps": steps, "features": {"r_n": "int64"}}).values("r_n") == every
    splits = {"splits": {**HALVES, "key": "k"}}
    as_text = convert(mill, spec | splits | {"source": csv_source(mill, "k,n", [*zip(KEYS, every, strict=True)] * 2)})
    assert by_split(convert(mill, spec | splits)) == by_split(as_text)


def test_a_fraction_is_one_key_whatever_its_scale(mill):
    values = [Decimal(n) / 10 for n in range(60)]
    source = parquet_files(mill, pa.array(values, pa.decimal128(5, 1)), pa.array(values, pa.decimal128(9, 4)))
    spec = {"source": source, "steps": [{"group": {"by": "k"}}], "features": {"n": INTS}, "splits": HALVES}
    groups = [record["n"] for records in convert(mill, spec).splits.values() for record in records]
    assert sorted(groups) == [[n, n] for n in range(60)]


@pytest.mark.parametrize(
    ("nested", "held_out"), [(False, [4, 5, 6, 7, 9, 11, 12]), (True, [2, 3, 5, 6, 8, 10, 11, 12, 14, 15, 16])]
)
def test_a_whole_row_with_a_decimal_keeps_the_split_that_earlier_releases_gave_it(mill, nested, held_out):
    values = [Decimal(n) / 10 for n in range(1, 17)]
    table = pa.table({"n": range(1, 17), "x": [{"a": x, "b": "1"} for x in values] if nested else values})
    pq.write_table(table, mill.folder / "in.parquet")
    spec = {"source": {"format": "parquet", "path": "in.parquet"}, "features": {"n": "int64"}, "splits": HALVES}
    assert by_split(convert(mill, spec))[1] == held_out


def test_one_instant_has_one_split_in_every_part(mill):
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


def test_dedupe_keeps_the_first_held_out_copy(mill, tiny_pieces):
    rows = [(n, n % 40, "train" if n < 80 or n % 40 < 10 else ["test", "dev"][n // 40 % 2]) for n in range(160)]
    splits = {"column": "part", "names": ["test", "train", "dev"]}
    spec = {"source": csv_source(mill, "n,k,part", rows), "features": {"n": "int64"}, "splits": splits}
    built = mill.build(spec | {"steps": [{"dedupe": "k"}], "checks": {"min_records": 0}}, workers=2)
    kept = [[n for [n] in built.column("n", split)] for split in splits["names"]]
    assert kept == [list(range(90, 120)), list(range(10)), []]
    within = convert(mill, spec | {"steps": [{"dedupe": ["k", "_split"]}]})
    assert by_split(within) == [list(range(90, 120)), list(range(40)), list(range(130, 160))]


def test_dedupe_keeps_every_row_whose_whole_key_is_missing(mill):
    keys = [(None, None), ("", None), (None, None), ("u", None), ("u", ""), ("", "v"), (None, "v")]
    source = jsonl_source(mill, [{"n": n, "a": a, "b": b} for n, (a, b) in enumerate(keys)])
    built = mill.build({"source": source, "steps": [{"dedupe": ["a", "b"]}], "features": {"n": "int64"}})
    assert built.column("n") == [[0], [1], [2], [3], [5]]


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("stratify", [None, "kind"])
def test_rows_without_the_key_of_a_dedupe_do_not_all_share_a_split(mill, several, stratify):
    source = csv_source(mill, "n,url,kind", [(n, "" if n < 100 else f"u{n % 20}", "a") for n in range(200)])
    spec = {"sources": {"web": source}} if several else {"source": source}
    spec |= {"steps": [{"dedupe": "url"}], "features": {"n": "int64"}, "splits": {**HALVES, "stratify": stratify}}
    train, test = by_split(convert(mill, spec))
    assert sorted(train + test) == list(range(120))
    assert 30 < sum(n < 100 for n in test) < 70


@pytest.mark.parametrize("step", [{"group": {"by": "user"}}, {"window": {"by": "user", "size": 2}}])
@pytest.mark.parametrize("types", [{}, {"user": "int64"}])
def test_rows_without_a_key_form_no_group(mill, step, types):
    source = csv_source(mill, "user,n", [(7, 1), ("", 2), ("", 3), (7, 4)], types=types)
    built = mill.build({"source": source, "steps": [step], "features": {"n": INTS}, "checks": {"max_rejected": 2}})
    assert built.column("n") == [[1, 4]]
    assert [(each["line"], each["reason"]) for each in built.rejects] == [(3, "missing_value"), (4, "missing_value")]


def joining(mill, theirs, **options):
    right = csv_source(mill, "k,who", theirs, "right.csv")
    return {
        "source": csv_source(mill, "k,n", [("", 1), ("x", 2), ("001", 3)]),
        "steps": [{"join": {"source": right, "key": "k", **options}}],
        "features": {"n": "int64", "who": {"type": "string", "default": "nobody"}},
    }


@pytest.mark.parametrize("broadcast_bytes", [0, 1 << 20])
def test_a_row_without_a_match_is_rejected_unless_how_says_otherwise(mill, monkeypatch, broadcast_bytes):
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", broadcast_bytes)
    theirs = [("", "a"), ("", "b"), ("x", "c"), ("1", "d")]
    with pytest.raises(CheckError, match=r"has no match; give the join `how: inner`"):
        mill.build(joining(mill, theirs))
    outcome = convert(mill, joining(mill, theirs))
    assert outcome.values("who") == ["c"]
    assert [(reject["row"], reject["reason"]) for reject in outcome.rejects] == [
        (",1", "no_match"),
        ("001,3", "no_match"),
    ]
    inner, left = (convert(mill, joining(mill, theirs, how=how)) for how in ("inner", "left"))
    assert (inner.values("who"), inner.rejects) == (["c"], [])
    assert (left.values("who"), left.rejects) == (["nobody", "c", "nobody"], [])


@pytest.mark.parametrize("theirs", [[], [("other", "a")]])
def test_a_left_join_may_match_nothing(mill, theirs):
    spec = joining(mill, theirs, how="left")
    spec["steps"].append({"filter": "who IS NULL"})
    assert mill.build(spec).column("n") == [[1], [2], [3]]
