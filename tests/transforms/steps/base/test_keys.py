"""`join`, `group`, `dedupe` and the splits compare keys by value, whatever their type."""

from decimal import Decimal

import pyarrow as pa
import pytest

from support.direct import convert
from support.specs import HALVES, INTS, csv_source
from support.steps import by_split, parquet_files

KEYS = [-3, 0, *range(1, 39), 2**53 + 1, 2**53 + 2]
NUMBERS = [
    (pa.decimal128(18, 0), pa.decimal128(22, 2)),
    (pa.decimal128(22, 2), pa.int64()),
    (pa.int64(), pa.decimal128(38, 10)),
]


def numbers(kind):
    return pa.array(map(Decimal, KEYS) if pa.types.is_decimal(kind) else KEYS, kind)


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
