"""Moving SQL steps together changes no record, and users still see the steps as they wrote them."""

import random

import pytest

from support.direct import convert, plan_of

COLUMNS = list("abcdef")


def random_spec(mill, rng):
    rows = [",".join(str(rng.randrange(9)) for _ in COLUMNS) for _ in range(30)]
    mill.write("in.csv", "\n".join([",".join(COLUMNS), *rows]) + "\n")
    steps = []
    for column in rng.choices(COLUMNS, k=14):
        other = rng.choice([column] * 5 + COLUMNS)
        steps += [{"derive": {column: f"{column} * 2 + {other}"}}]
        steps += [rng.choice([{"fill": {"from": other, "with": "mean"}}, {"scale": {"from": column, "how": "range"}}])]
    steps.insert(rng.randrange(len(steps)), rng.choice([{"filter": "_line % 3 > 0"}, {"derive": {"a": "b"}}]))
    return {
        "source": {"format": "csv", "path": "in.csv", "types": dict.fromkeys(COLUMNS, "float64")},
        "steps": steps,
        "features": dict.fromkeys(COLUMNS, "float32"),
    }


@pytest.mark.parametrize("seed", range(6))
def test_the_records_are_those_of_the_written_order(mill, monkeypatch, seed):
    spec = random_spec(mill, random.Random(seed))
    moved = convert(mill, spec)
    monkeypatch.setattr("recordmill.transforms.plan.passes.in_quick_order", list)
    written = convert(mill, spec)
    assert list(moved.stages) != list(written.stages)
    assert (moved.records, moved.stages) == (written.records, written.stages)
    assert [stage.name for stage in moved.plan.last_pass.listed_stages] == list(written.stages)


def test_steps_stay_where_a_tolerated_reject_could_show_their_order(mill):
    last = plan_of(mill, random_spec(mill, random.Random(0)) | {"checks": {"max_rejected": 1}}).last_pass
    assert tuple(last.stages) == last.listed_stages
