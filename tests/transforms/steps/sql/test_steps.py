"""The `derive`, `filter` and `require` steps."""

import pytest

from recordmill.schemas import SpecError
from support.steps import run


def test_derive_works_in_order_and_filter_counts(mill):
    steps = [{"derive": {"n": "n * 10", "m": "N + len(tags)", "mass": "Body Mass (g)"}}, {"filter": "m <> 20"}]
    outcome = run(mill, steps, {"m": "int64", "mass": "int64"})
    assert outcome.records == [{"m": [12], "mass": [10]}, {"m": [31], "mass": [30]}]
    assert outcome.stages["steps[1] filter"].filtered == 1


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('"Body Mass (g)"::INT + 1', ["11", "21", "31"]),
        ("word.upper()", ["A", "B", "OOPS"]),
        ("array_to_string([upper(t) FOR t IN tags IF t <> 'y'], '')", ["X", "", "Z"]),
        ("len(list_transform(tags, lambda word: word || n))", ["2", "0", "1"]),
        ("_seed -- a comment", ["5", "5", "5"]),
        ("'); DROP TABLE rows; --'", ["); DROP TABLE rows; --"] * 3),
        ("_file", ["in.csv"] * 3),
        ("{'a': word}.a", ["a", "b", "oops"]),
        (True, ["true"] * 3),
    ],
)
def test_expressions(mill, expression, expected):
    assert run(mill, [{"derive": {"x": expression}}], {"x": "string"}, seed=5).values("x") == expected


def test_column_names_cannot_alter_a_query(mill):
    name = 'x" FROM rows; --'
    content = '"x"" FROM rows; --",b\n4,5\n'
    steps = [{"derive": {"y": name, 'z") --': '"x"" FROM rows; --" || b'}}]
    assert run(mill, steps, {"y": "string", 'z") --': "string"}, content).records == [{"y": [b"4"], 'z") --': [b"45"]}]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("sum(n)", "aggregates"),
        ("unnest(tags)", "unnest"),
        ("row_number() OVER ()", "window"),
        ("(SELECT 1)", "subqueries"),
        ("random()", "may differ between runs"),
        ("now()", "may differ between runs"),
        ("current_date", "may differ between runs"),
        ("n AS m", "alias"),
        ("Body Mass", "alias"),
        ("n, n", "single expression"),
        ("1 FROM read_csv('in.csv')", "single expression"),
        ("1; SELECT 2", "single expression"),
        ("n) FROM rows --", "not valid SQL"),
        ("word < 'b'", "'word' is text of undeclared type"),
        ("word BETWEEN 'a' AND 'b'", "undeclared type"),
        ("word + 1", "unless the source's `types`"),
        ("vocabulary_size('nope')", "unknown vocabulary 'nope'"),
    ],
)
def test_refused_expressions(mill, expression, message):
    with pytest.raises(SpecError, match=r"steps\[0\].derive.x") as caught:
        run(mill, [{"derive": {"x": expression}}], {"x": "string"})
    assert message in str(caught.value)


def test_names_that_differ_only_in_case_are_not_mixed_up(mill):
    with pytest.raises(SpecError, match="SQL cannot tell 'a' from 'A'"):
        run(mill, [{"derive": {"x": "a || A"}}], {"x": "string"}, "a,A\n1,2\n")


def test_declared_text_may_be_compared(mill):
    outcome = run(mill, [{"filter": "word < 'c'"}], {"n": "int64"}, source={"types": {"word": "string"}})
    assert outcome.values("n") == [1, 2]


@pytest.mark.parametrize(
    "step",
    [
        {"derive": {"word": "if(n = 3, word, '7')::INT"}},
        {"filter": "if(n = 3, word, '7')::INT = 7"},
        {"require": "len(list_transform([word], lambda w: if(n = 3, w, '7')::INT)) = 1"},
    ],
)
def test_a_failing_expression_rejects_its_row_alone(mill, step):
    outcome = run(mill, [step], {"n": "int64"})
    assert (outcome.values("n"), outcome.reasons) == ([1, 2], [(4, "expression_failed")])
    assert "'oops'" in outcome.rejects[0]["message"]
    assert outcome.rejects[0]["row"] == "3,oops,z,30"


def test_require_rejects_what_is_not_true(mill):
    outcome = run(mill, [{"require": "nullif(n, 1) < 3"}], {"n": "int64"})
    assert (outcome.values("n"), outcome.reasons) == ([2], [(2, "requirement_failed"), (4, "requirement_failed")])
