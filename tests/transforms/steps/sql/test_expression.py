"""`draw`, known mistakes, failing rows, text compared with numbers, slices of shared lists, and wide or deep SQL."""

import itertools
import random

import numpy as np
import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.specs import INTS, csv_source, jsonl_source

SCORES = ["0", "0.0", "0.4", "1e-30", "0.54", "0.5", "1", "1.0", " 1 ", "-1.4", "9007199254740993", "9007199254740992"]


def derived(mill, source, feature="int64", seed=0, steps=(), **expressions):
    spec = {"source": source, "seed": seed, "steps": [*steps, {"derive": expressions}]}
    return convert(mill, {**spec, "features": dict.fromkeys(expressions, feature)})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("score <> 0", lambda x: x != 0),
        ("1 = score", lambda x: x == 1),
        ("score = -1", lambda x: False),
        ("score = 0.5", lambda x: x == 0.5),
        ("score = 9007199254740993", lambda x: x == 9007199254740993),
        ("trim(score) = zero", lambda x: x == 0),
        ("score = zero + 1", lambda x: x == 1),
        ("score IN (0, 1)", lambda x: x in (0, 1)),
        ("score NOT IN (zero, 0.5)", lambda x: x not in (0, 0.5)),
        ("score IS DISTINCT FROM 0", lambda x: x != 0),
        ("nullif(score, 0) IS NULL", lambda x: x == 0),
        ("CASE score WHEN 0 THEN true ELSE false END", lambda x: x == 0),
        ("[each = 0 FOR each IN [score] IF each <> 1] = [true]", lambda x: x == 0),
        ("{'is': score = 0}.is", lambda x: x == 0),
    ],
)
def test_text_is_compared_with_a_number_as_a_number(mill, expression, expected):
    source = csv_source(mill, "score,zero", [(score, 0) for score in SCORES], types={"zero": "int64"})
    numbers = [int(score) if len(score) > 9 else float(score) for score in SCORES]
    assert derived(mill, source, x=expression).values("x") == [expected(number) for number in numbers]


def test_text_is_still_compared_with_text_as_text_and_a_word_is_no_number(mill):
    source = csv_source(mill, "a,b", [("1.0", "1"), ("x", "x")])
    outcome = derived(mill, source, same="a = b", one="a IN ('1', 'x')")
    assert (outcome.values("same"), outcome.values("one")) == ([0, 1], [0, 1])
    assert derived(mill, source, x="a = 1").reasons == [(3, "expression_failed")]


@pytest.mark.parametrize("slicing", ["items[a:b]", "items[:b]", "items[a:]", "list_slice(items, a, b)", "text[a:b]"])
def test_a_slice_of_a_shared_column_is_duckdbs_own(mill, slicing):
    bounds = list(itertools.product([-400, -301, -300, -2, -1, 0, 1, 2, 300, 301, None], repeat=2))
    values = [{"items": list(range(size)), "text": "abc" * (size // 3)} for size in (300, 0)] + [{}]
    together = [{**value, "a": [a for a, _ in bounds], "b": [b for _, b in bounds]} for value in values]
    apart = [{**value, "a": a, "b": b} for value in values for a, b in bounds]
    feature = {"type": "string", "optional": True} if "text" in slicing else {**INTS, "optional": True}
    shared = derived(mill, jsonl_source(mill, together), feature, steps=[{"explode": ["a", "b"]}], x=slicing)
    assert shared.records == derived(mill, jsonl_source(mill, apart), feature, x=slicing).records


def draws(mill, *expressions, seed=0, types=None):
    source = csv_source(mill, "user", [[n] for n in range(4000)], types=types or {"user": "int64"})
    outcome = derived(mill, source, {"raw": "float64"}, seed, **{f"x{at}": text for at, text in enumerate(expressions)})
    return [np.frombuffer(b"".join(r[f"x{at}"][0] for r in outcome.records)) for at in range(len(expressions))]


def test_draws_are_uniform_and_independent_across_seeds_and_arguments(mill):
    found = draws(
        mill,
        "draw(user)",
        "draw('a', user)",
        "draw('b', user)",
        "draw(user, 'a')",
        "draw(user, NULL)",
        "draw(user + 1)",
    )
    found += draws(mill, "draw(user)", seed=1) + draws(mill, "draw(user)", seed=-(2**63))
    for first, second in itertools.combinations(found, 2):
        cells = np.histogram2d(first, second, 4, [[0, 1], [0, 1]])[0]
        assert cells.sum() == 4000
        assert ((cells - 250) ** 2 / 250).sum() < 45, "chi-squared with 15 degrees of freedom"


def test_a_draw_depends_on_values_and_not_on_their_types(mill):
    [typed], [text] = draws(mill, "draw(user)"), draws(mill, "draw(user)", types={"user": "string"})
    others = draws(mill, "draw(user::DOUBLE)", "draw(user::DECIMAL(9, 2))", "[draw(each) FOR each IN [user]][1]")
    assert all(np.array_equal(typed, other) for other in (text, *others))
    assert typed[:3].round(6).tolist() == [0.338612, 0.303558, 0.056729], "a release must not change a draw"


def test_a_sample_and_a_split_drawn_apart_are_independent(mill):
    def outcome(sample, split):
        steps = [{"filter": sample}, {"derive": {"part": f"if({split}, 'test', 'train')"}}]
        source = csv_source(mill, "user", [[n] for n in range(2000)], types={"user": "int64"})
        splits = {"column": "part", "names": ["train", "test"]}
        return convert(mill, {"source": source, "steps": steps, "features": {"user": "int64"}, "splits": splits})

    new = outcome("draw('sample', user) < 0.25", "draw('split', user) < 0.1")
    assert (len(new.splits["train"]), len(new.splits["test"]), new.warnings) == (
        pytest.approx(450, abs=60),
        pytest.approx(50, abs=20),
        [],
    )


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("hash(_seed, n) % 2", "use draw instead"),
        ("hash(n, _seed + 1) % 2", "use draw instead"),
        ("[hash([_seed, each]) % 2 FOR each IN [n]][1]", "use draw instead"),
        ("_seed.hash(n) % 2", "use draw instead"),
        ("[1, 2, n][0]", "SQL counts from 1"),
        ("list_extract([n], 0)", "SQL counts from 1"),
        ("[[n]][0][1]", "SQL counts from 1"),
        ("len((n::VARCHAR)[0])", "SQL counts from 1"),
        ("len(split_part(n::VARCHAR, ',', 0))", "SQL counts from 1"),
    ],
)
def test_known_mistakes_are_refused(mill, expression, advice):
    with pytest.raises(SpecError, match=rf"steps\[0\].derive.x: .*{advice}"):
        derived(mill, csv_source(mill, "n", [[7]], types={"n": "int64"}), x=expression)


def test_what_only_looks_like_a_mistake_is_evaluated(mill):
    expressions = [
        "(hash(n) = hash(7::BIGINT))::INT * 7 + _seed",
        "[n, 1][0:1][1]",
        "[0, n][-1]",
        "(('[' || n || ']')::JSON)[0]::INT",
        "(to_json({'a': [n]}) -> 'a')[0]::INT",
        "MAP {0: n}[0]",
    ]
    source = csv_source(mill, "n", [[7]], types={"n": "int64"})
    [record] = derived(mill, source, **{f"x{at}": text for at, text in enumerate(expressions)}).records
    assert list(record.values()) == [[7]] * len(expressions)


@pytest.mark.parametrize(
    ("expression", "good", "bad", "value"),
    [
        ("hour(timezone(s, TIMESTAMP '2024-01-01 12:00'))", "Asia/Tokyo", "Mars/X", 3),
        ("year(strptime(s, '%Y %Z'))", "2024 UTC", "2024 Foo", 2024),
        ("'a' LIKE s ESCAPE '!'", "_", "!", 1),
        ("s::INT", "5", "five", 5),
    ],
)
def test_any_error_on_a_row_rejects_that_row_alone(mill, expression, good, bad, value):
    failing = {0, 1, 39, *random.Random(0).sample(range(40), 4)}
    source = jsonl_source(mill, [{"n": n, "s": bad if n in failing else good} for n in range(40)])
    outcome = derived(mill, source, x=expression, m="n + 0")
    assert outcome.reasons == [(n + 1, "expression_failed") for n in sorted(failing)]
    assert [(r["m"], r["x"]) for r in outcome.records] == [([n], [value]) for n in range(40) if n not in failing]


def test_a_build_counts_the_row_whose_error_duckdb_cannot_catch(mill):
    spec = {
        "source": jsonl_source(mill, [{"s": "UTC"}, {"s": "Mars/X"}]),
        "steps": [{"derive": {"y": "timezone(s, TIMESTAMP '2024-01-01')::VARCHAR"}}],
        "features": {"y": "string"},
        "checks": {"max_rejected": 1},
    }
    built = mill.build(spec)
    [reject] = built.rejects
    assert (built.column("y"), reject["line"]) == ([[b"2024-01-01 00:00:00+00"]], 2)
    assert "Unknown TimeZone 'Mars/X'" in reject["message"]


def test_a_draw_without_arguments_is_refused(mill):
    with pytest.raises(SpecError, match="draw needs something that tells the rows apart"):
        draws(mill, "draw()")


def test_more_steps_than_python_can_nest(mill):
    chain = {f"x{n + 1}": f"x{n}" for n in range(1200)}
    spec = {"source": csv_source(mill, "x0", [[7]]), "steps": [{"derive": chain}], "features": {"x1200": "int64"}}
    assert convert(mill, spec).values("x1200") == [7]


@pytest.mark.parametrize("terms", [400, 5000])
def test_sql_that_is_too_deep_is_a_spec_error(mill, terms):
    source = csv_source(mill, "a", [[1]], types={"a": "int64"})
    assert derived(mill, source, b=" + ".join("a" * 200)).values("b") == [200]
    with pytest.raises(SpecError, match=r"steps\[0\].derive.b: this SQL is nested too deeply"):
        derived(mill, source, b=" + ".join("a" * terms))


def test_any_text_differs_from_a_column_without_values(mill):
    source = jsonl_source(mill, [{"a": "cat", "b": None}, {"a": None, "b": None}])
    outcome = derived(mill, source, same="coalesce(a = b, false)", distinct="b IS DISTINCT FROM a")
    assert (outcome.values("same"), outcome.values("distinct")) == ([0, 0], [1, 0])


def test_deep_sql_may_compare_text(mill):
    nested = "nullif(" * 9 + "c" + "".join(f", {n})" for n in range(9))
    source = csv_source(mill, "c", [["1.0"], ["0.6"], ["0x10"]])
    outcome = derived(mill, source, total="if(c = 1, 1, 0)" + " + 1" * 150, gone=f"{nested} IS NULL", hex="c = 16")
    assert [outcome.values(name) for name in ("total", "gone", "hex")] == [[151, 150, 150], [1, 0, 0], [0, 0, 1]]


def test_log1p_keeps_the_digits_of_small_numbers(mill):
    values = [0, 1e-300, 1e-17, 1e-9, -0.5, 7, 1e300, float("inf")]
    source = csv_source(mill, "x", [[value] for value in values], types={"x": "float64"})
    outcome = derived(mill, source, {"raw": "float64", "finite": False}, y="log1p(x)")
    assert np.frombuffer(b"".join(r["y"][0] for r in outcome.records)) == pytest.approx(np.log1p(values), 1e-15, 0)


@pytest.mark.parametrize("argument", ["x", "n", "x::FLOAT", "n * 0.5", "if(n = 3, NULL, x)", "n::INT -- a comment\n"])
def test_log1p_is_the_same_outermost_and_inside(mill, argument):
    rows = [[1e-17, 0], [0.3, 3], [float("nan"), 2**31 - 1], [-1, -1], [-2, -2]]
    source = csv_source(mill, "x,n", rows, types={"x": "float64", "n": "int64"})
    feature = {"raw": "float64", "optional": True, "finite": False}
    outcome = derived(mill, source, feature, outer=f"log1p({argument})", inner=f"coalesce(log1p({argument}), NULL)")
    assert outcome.column("outer") == outcome.column("inner") and len(outcome.records) == len(rows)


def test_token_id_and_the_name_of_the_split(mill):
    spec = {
        "source": csv_source(mill, "k", [[n % 9] for n in range(40)] + [["it's"]]),
        "vocabularies": {"v": {}},
        "steps": [
            {"lookup": {"from": "k", "to": "id", "vocabulary": "v"}},
            {"filter": "_split = 'test'"},
            {"group": {"by": "k"}},
            {"derive": {"last": "token_id('v', 'it''s')", "name": "_split"}},
        ],
        "features": {"last": "int64", "name": "string"},
        "splits": {"fractions": {"train": 0.5, "test": 0.5}},
    }
    outcome = convert(mill, spec)
    assert (outcome.records, outcome.splits["test"][0]) == ([], {"last": [9], "name": [b"test"]})
    spec["steps"][3]["derive"]["last"] = "token_id('v', 'absent')"
    with pytest.raises(SpecError, match="does not have the token 'absent'"):
        convert(mill, spec)
