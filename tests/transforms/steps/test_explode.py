"""The `explode` step."""

from support.steps import run


def test_two_explodes_give_the_cross_product(mill):
    steps = [{"derive": {"k": "[1, 2]"}}, {"explode": "tags"}, {"explode": "k"}]
    outcome = run(mill, steps, {"tags": "string", "k": "int64"})
    pairs = list(zip(outcome.values("tags"), outcome.values("k"), strict=True))
    assert pairs == [(tag, k) for tag in "xyz" for k in (1, 2)]
    assert outcome.stages["steps[1] explode"].filtered == 1
    assert outcome.statistics["train"]["source_rows"] == 2


def test_lists_explode_side_by_side(mill):
    outcome = run(mill, [{"derive": {"k": "[7, 8]"}}, {"explode": ["tags", "k"]}], {"tags": "string", "k": "int64"})
    assert outcome.records == [{"tags": [b"x"], "k": [7]}, {"tags": [b"y"], "k": [8]}]
    assert outcome.reasons == [(3, "wrong_shape"), (4, "wrong_shape")]
