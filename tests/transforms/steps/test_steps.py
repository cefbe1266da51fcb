"""derive, filter, require, explode, group, join, dedupe and splits, against plain Python."""

import random
from collections import defaultdict

import numpy as np
import pytest

from recordmill.schemas import SpecError
from support.direct import convert

TABLE = "n,word,tags,Body Mass (g)\n1,a,x|y,10\n2,b,,20\n3,oops,z,30\n"
INTS = {"type": "int64", "shape": [-1]}
STRINGS = {"type": "string", "shape": [-1]}


def run(mill, steps, features, content=TABLE, source=(), **more):
    mill.write("in.csv", content)
    defaults = {"types": {"n": "int64"}, "lists": {"tags": "|"}} if content is TABLE else {}
    source = {"format": "csv", "path": "in.csv", **defaults, **dict(source)}
    return convert(mill, {"source": source, "steps": steps, "features": features, **more})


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


def test_order_is_by_the_number_and_in_full_precision(mill):
    content, floats = "u,t,i\n1,1700000050,b\n1,1700000001,a\n", {"type": "float32", "shape": [-1]}
    outcome = run(mill, [{"group": {"by": "u", "order_by": "t"}}], {"t": floats, "i": STRINGS}, content)
    assert outcome.column("i") == [[b"a", b"b"]]
    with pytest.raises(SpecError, match="still text here"):
        run(mill, [{"derive": {"z": "trim(t)"}}, {"group": {"by": "u", "order_by": "z"}}], {"z": INTS}, content)


def test_a_key_of_an_unusable_type_is_a_spec_error(mill):
    with pytest.raises(SpecError, match=r"steps\[1\].dedupe: a column's type cannot be used"):
        run(mill, [{"derive": {"z": "INTERVAL 1 DAY"}}, {"dedupe": "z"}], {"n": "int64"})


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


def events(count=400):
    rng = random.Random(1)
    rows = [(f"u{int(rng.paretovariate(0.6)) % 40}", rng.randrange(12), n) for n in range(count)]
    return rows, "user,time,item\n" + "".join(f"{user},{time},{item}\n" for user, time, item in rows)


@pytest.fixture(params=["distinct hashes", "colliding hashes"])
def hashes(request, monkeypatch):
    if request.param == "colliding hashes":
        from recordmill.transforms.kernels.hashing import hash_keys

        for module in ("base.keys", "join", "dedupe"):
            monkeypatch.setattr(f"recordmill.transforms.steps.{module}.hash_keys", lambda *a: hash_keys(*a) & 3)


@pytest.mark.parametrize(
    ("keep", "part"), [({}, slice(None)), ({"first": 3}, slice(3)), ({"last": 3}, slice(-3, None))]
)
def test_group_orders_with_ties_in_source_order(mill, tiny_pieces, hashes, keep, part):
    rows, content = events()
    groups = defaultdict(list)
    for user, _, item in sorted(rows, key=lambda row: row[1]):
        groups[user].append(item)
    steps = [{"group": {"by": "user", "order_by": "time", **keep}}]
    outcome = run(mill, steps, {"user": "string", "item": INTS}, content, {"types": {"time": "int64"}})
    expected = sorted(((user, items[part]) for user, items in groups.items()), key=lambda group: min(group[1]))
    assert list(zip(outcome.values("user"), outcome.column("item"), strict=True)) == expected


def test_group_refuses_undeclared_order_and_rejects_an_oversized_group_by_key(mill):
    rows, content = events()
    with pytest.raises(SpecError, match="'time' is text of undeclared type"):
        run(mill, [{"group": {"by": "user", "order_by": "time"}}], {"item": INTS}, content)
    outcome = run(mill, [{"group": {"by": "user"}}], {"item": INTS}, content, limits={"max_group_size": "3KiB"})
    assert outcome.reasons == [(item + 2, "group_too_large") for user, _, item in rows if user == "u1"]
    assert "user = 'u1'" in outcome.rejects[0]["message"]
    assert sum(map(len, outcome.column("item"))) == 400 - len(outcome.rejects)


@pytest.mark.parametrize("key", ["user || time", "[user, time]", "{'u': user, 't': nullif(time, '3')}"])
def test_dedupe_keeps_the_first_of_each_key(mill, tiny_pieces, hashes, key):
    rows, content = events()
    firsts = {(user + str(time) if "||" in key else (user, time)): item for user, time, item in reversed(rows)}
    outcome = run(mill, [{"derive": {"key": key}}, {"dedupe": "key"}], {"item": "int64"}, content)
    assert outcome.values("item") == sorted(firsts.values())
    assert outcome.stages["steps[1] dedupe"].filtered == 400 - len(firsts)


def join(mill, features, right="id,label\n3,c\n1,a\n3,d\n,e\n", types=None, **options):
    mill.write("right.csv", right)
    source = {"format": "csv", "path": "right.csv", "types": {"id": "int64"} if types is None else types}
    return run(mill, [{"join": {"source": source, "key": {"n": "id"}, **options}}], features)


def test_join(mill, hashes):
    features = {"n": "int64", "label": {"type": "string", "optional": True}}
    inner, left = join(mill, features, how="inner"), join(mill, features, how="left")
    assert (inner.values("n"), inner.values("label")) == ([1, 3, 3], ["a", "c", "d"])
    assert (left.values("n"), left.values("label")) == ([1, 2, 3, 3], ["a", None, "c", "d"])
    assert inner.stages["steps[0] join"].unmatched == left.stages["steps[0] join"].unmatched == 1


def test_join_errors_and_prefix(mill):
    with pytest.raises(SpecError, match="'n' is int64, but 'id' of the joined source is string"):
        join(mill, {"n": "int64"}, types={})
    with pytest.raises(SpecError, match="both sides have a column 'word'; set `prefix`"):
        join(mill, {"n": "int64"}, "id,word\n1,5\n")
    with pytest.raises(SpecError, match="unknown column 'id'; did you mean 'idd'"):
        join(mill, {"n": "int64"}, "idd\n1\n", types={})
    outcome = join(mill, {"word": "string", "r_word": "int64"}, "id,word\n1,5\n", prefix="r_")
    assert outcome.records == [{"word": [b"a"], "r_word": [5]}]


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


def test_a_group_with_a_date_that_python_cannot_hold_is_rejected_whole(mill):
    steps = [{"derive": {"t": "'infinity'::TIMESTAMP"}}, {"group": {"by": "n"}}, {"require": "len(t) > 1"}]
    assert [reject["row"]["n"] for reject in run(mill, steps, {"n": "int64"}).rejects] == [1, 2, 3]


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


def test_a_join_needs_a_split_key(mill):
    steps = [{"join": {"source": {"format": "csv", "path": "in.csv"}, "key": "word", "prefix": "r_"}}]
    with pytest.raises(SpecError, match="`key` is required"):
        run(mill, steps, {"n": "int64"}, splits={"fractions": {"a": 0.5, "b": 0.5}})
