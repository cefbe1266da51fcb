"""Moving SQL steps together changes no record, and users still see the steps as they wrote them."""

import random
from itertools import chain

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
    monkeypatch.setattr("recordmill.transforms.plan.passes.move_sql_together", list)
    written = convert(mill, spec)
    assert list(moved.stages) != list(written.stages)
    assert (moved.records, moved.stages) == (written.records, written.stages)
    assert [stage.name for stage in moved.plan.last_pass.listed_stages] == list(written.stages)


def test_steps_stay_where_a_tolerated_reject_could_show_their_order(mill):
    last = plan_of(mill, random_spec(mill, random.Random(0)) | {"checks": {"max_rejected": 1}}).last_pass
    assert tuple(last.stages) == last.listed_stages


@pytest.mark.parametrize("between", [[], [{"hash": {"from": "text", "to": "bucket", "buckets": 4}}]])
def test_a_step_that_rejects_every_row_is_named_and_no_earlier_fit_is_blamed(mill, between):
    mill.write("in.csv", "a,b,c,d,e,f,text\n1,2,3,4,5,6,word\n")
    pairs = [[{"derive": {column: f"{column} * 2"}}, {"fill": {"from": column, "with": "mean"}}] for column in COLUMNS]
    failing = [{"derive": {"n": "text::INT"}}, {"fill": {"from": "n", "with": "mean"}}]
    spec = {
        "source": {"format": "csv", "path": "in.csv", "types": dict.fromkeys(COLUMNS, "float64")},
        "steps": [*chain.from_iterable(pairs), *between, *failing],
        "features": dict.fromkeys([*COLUMNS, "n"], "float32"),
    }
    assert convert(mill, spec).reasons == [(2, "expression_failed")]
