"""The `window` step, against plain Python."""

import random

import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.specs import HALVES, INTS, csv_source


def series(mill, keys, rows=400, kind="int64"):
    rng = random.Random(keys)
    made = [(n, rng.randrange(keys), rng.randrange(10_000)) for n in range(rows)]
    spelled = [(n, key, f"{time:05}") for n, key, time in made]
    return made, csv_source(mill, "n,k,t", spelled, types={"t": kind})


def windows_of(rows, size, every):
    found = []
    for key in {row[1] for row in rows}:
        run = [row[0] for row in sorted(rows, key=lambda row: row[2]) if row[1] == key]
        found += [run[start : start + size] for start in range(0, len(run) - size + 1, every)]
    return sorted(found)


@pytest.mark.parametrize(("size", "every"), [(1, 1), (5, 1), (5, 2), (5, 5), (3, 7), (500, 1)])
@pytest.mark.parametrize("keys", [1, 30])
def test_windows(mill, keys, size, every):
    rows, source = series(mill, keys)
    steps = [{"window": {"by": "k", "order_by": "t", "size": size, "every": every}}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"n": INTS, "k": "int64"}})
    expected = windows_of(rows, size, every)
    assert outcome.column("n") == expected
    covered = len({n for window in expected for n in window})
    assert (outcome.stages["steps[0] window"].filtered, outcome.statistics["train"]["source_rows"]) == (
        400 - covered,
        covered,
    )


@pytest.mark.parametrize(
    ("size", "every", "kind"), [(90, 1, "int64"), (4, 3, "string"), (3, 7, "float64"), (4, 1, None)]
)
def test_a_series_that_is_too_large_for_memory_is_read_in_chunks(mill, tiny_pieces, size, every, kind):
    rows, source = series(mill, 1, 1500, kind or "int64")
    steps = [{"window": {"order_by": ["t"] if kind else [], "size": size, "every": every}}]
    built = mill.build({"source": source, "steps": steps, "features": {"n": INTS}}, workers=2)
    assert built.column("n") == windows_of(rows if kind else [(n, 0, n) for n, _, _ in rows], size, every)


def test_windows_stay_within_a_split(mill):
    _, source = series(mill, 30)
    spec = {"source": source, "steps": [{"window": {"by": "k", "size": 2}}], "features": {"k": "int64"}}
    train, test = ({r["k"][0] for r in rows} for rows in convert(mill, {**spec, "splits": HALVES}).splits.values())
    assert (len(train | test), train & test) == (30, set())
    with pytest.raises(SpecError, match=r"splits\.column"):
        convert(mill, {**spec, "steps": [{"window": {"size": 2}}], "splits": HALVES})


def test_a_split_that_is_decided_after_overlapping_windows_is_refused(mill):
    steps = [{"window": {"by": "k", "size": 2}}, {"derive": {"first": "n[1]"}}]
    spec = {"source": series(mill, 3)[1], "steps": steps, "features": {"k": "int64"}}
    with pytest.raises(SpecError, match=r"decided after steps.0. window.*`splits.key: .k.`"):
        mill.build(spec | {"splits": {**HALVES, "key": "first"}})
