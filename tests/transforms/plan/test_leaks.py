"""Held-out rows reach neither the training split nor what is fitted, unless the spec says so."""

import pytest

from recordmill.schemas import CheckError, SpecError
from support.direct import convert
from support.specs import HALVES, INTS, csv_source, jsonl_source, lookup, python_step, tokenize

WORDS = {"v": {"tokenizer": "words"}}
BY_PART = {"column": "part", "names": ["train", "test"]}
LOOKUP, SCALE = lookup("item", "made", "items"), {"scale": {"from": "x", "to": "made", "how": "z_score"}}


def texts_spec(mill, size, steps=None):
    """Thirty texts of `size` bytes, each in ten rows."""
    rows = [(n, n % 30, f"{n % 30:x>{size}}") for n in range(300)]
    return {
        "source": csv_source(mill, "n,k,text", rows),
        "vocabularies": WORDS,
        "steps": steps or [tokenize("text", "ids", "v")],
        "features": {"n": "int64", "k": "int64"},
        "splits": HALVES,
    }


def in_both(outcome):
    train, test = ({record["k"][0] for record in records} for records in outcome.splits.values())
    assert train and test
    return train & test


def test_copies_of_a_tokenized_text_share_a_split(mill):
    built = mill.build(texts_spec(mill, 32))
    train, test = ({k for [k] in built.column("k", split)} for split in ("train", "test"))
    assert (len(train | test), train & test) == (30, set())


@pytest.mark.parametrize(
    "steps",
    [
        [{"derive": {"prompt": "'Q: ' || TEXT"}}, tokenize("prompt", "ids", "v")],
        [{"dedupe": "n"}, tokenize("text", "ids", "v")],
    ],
)
def test_the_text_is_hashed_as_the_source_has_it(mill, steps):
    plain = convert(mill, texts_spec(mill, 40)).split_of("n")
    assert convert(mill, texts_spec(mill, 40, steps)).split_of("n") == plain


def test_short_texts_are_split_by_their_rows(mill):
    spec = texts_spec(mill, 31)
    assert convert(mill, spec).split_of("n") == convert(mill, spec | {"steps": []}).split_of("n")


def test_copies_of_a_text_share_a_split_across_sources(mill):
    spec = texts_spec(mill, 32)
    other = jsonl_source(mill, [{"n": 1000 + k, "k": k, "body": f"{k:x>32}"} for k in range(30)])
    sources = {"a": spec.pop("source"), "b": other | {"steps": [{"derive": {"text": "body"}}]}}
    assert in_both(convert(mill, spec | {"sources": sources})) == set()


def test_a_group_holds_one_split_even_if_its_column_is_exploded_later(mill):
    rows = [("s", 0, "train"), ("s", 0, "train"), ("s", 1, "test"), ("s", 1, "test")]
    spec = {
        "source": csv_source(mill, "shop,y,part", rows, types={"y": "int64"}),
        "steps": [{"group": {"by": "shop"}}, {"derive": {"mean": "list_avg(y)"}}, {"explode": ["y", "part"]}],
        "features": {"mean": "float32"},
        "splits": BY_PART,
    }
    built = mill.build(spec)
    assert (built.column("mean"), built.column("mean", "test")) == ([[0], [0]], [[1], [1]])


def leaving_last_out(mill, first_step, **splits):
    """Each user's last event is the test record, and every record repeats the user's history."""
    rows = [("u", 1, "a", 1), ("u", 2, "b", 1), ("u", 3, "rare", 1), ("w", 1, "b", 1), ("w", 2, "a", 7)]
    steps = [
        first_step,
        {"group": {"by": "user", "order_by": "t"}},
        {"derive": {"place": "range(1, len(t) + 1)"}},
        {"explode": "place"},
        {"derive": {"part": "if(place = len(t), 'test', 'train')", "target": "made[place]"}},
    ]
    return {
        "source": csv_source(mill, "user,t,item,x", rows, types={"t": "int64", "x": "float64"}),
        "vocabularies": {"items": {"unknown": "token", "min_count": 2}, "labels": {}},
        "steps": steps,
        "features": {"target": "float32"},
        "splits": BY_PART | splits,
    }


@pytest.mark.parametrize("step", [LOOKUP, SCALE])
def test_a_fit_before_the_split_is_refused(mill, step):
    with pytest.raises(SpecError, match=rf"steps.0. {next(iter(step))}.* steps.4. derive part.*`splits.fit_on: all`"):
        mill.build(leaving_last_out(mill, step))


def test_with_fit_on_all_a_value_counts_once_where_its_step_stands(mill):
    built = mill.build(leaving_last_out(mill, LOOKUP, fit_on="all"))
    assert [built.tokens("items")[int(index)] for [index] in built.column("target", "test")] == ["<unk>", "a"]
    scaled = convert(mill, leaving_last_out(mill, SCALE, fit_on="all"))
    assert scaled.values("target") == pytest.approx([-0.5] * 3), "1, 1, 1, 1 and 7 have mean 2.2 and deviation 2.4"


def test_a_label_set_may_come_before_the_split(mill):
    assert convert(mill, leaving_last_out(mill, lookup("item", "made", "labels"))).tokens("labels") == [
        "a",
        "b",
        "rare",
    ]


def folds(mill, **splits):
    return {
        "source": csv_source(mill, "x,fold", [(1, "f0"), (2, "f1"), (5, "f2")]),
        "vocabularies": {"v": {"unknown": "token"}},
        "steps": [lookup("x", "id", "v"), {"scale": {"from": "x", "how": "range"}}],
        "features": {"x": "float32"},
        "splits": splits,
    }


BY_FOLD = {"column": "fold", "names": ["f0", "f1", "f2"]}


@pytest.mark.parametrize("splits", [BY_FOLD, {"fractions": {"a": 0.34, "b": 0.33, "c": 0.33}}])
def test_equal_folds_need_fit_on(mill, splits):
    with pytest.raises(SpecError, match=r"no split is named train.*`splits.fit_on: all`"):
        mill.build(folds(mill, **splits))
    assert sum(map(len, convert(mill, folds(mill, **splits) | {"steps": []}).splits.values())) == 3


@pytest.mark.parametrize(("fit_on", "seen", "middle"), [("all", "125", 0.25), (["f0", "f1"], "12", 1)])
def test_fit_on_chooses_the_rows_of_fits_and_vocabularies(mill, fit_on, seen, middle):
    built = mill.build(folds(mill, **BY_FOLD, fit_on=fit_on))
    assert [token for token in built.tokens("v") if token.isdigit()] == list(seen)
    assert built.column("x", "f1") == [[middle]]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_default_key_after_a_join_is_refused_only_if_rows_are_repeated(mill, copies):
    right = csv_source(mill, "n,tag", [(n, f"t{n + copy}") for n in range(40) for copy in range(copies)], "right.csv")
    spec = {
        "source": csv_source(mill, "n,text", [(n, "a") for n in range(40)]),
        "steps": [{"join": {"source": right, "key": "n"}}, {"group": {"by": "tag"}}],
        "features": {"tag": "string"},
        "splits": HALVES,
    }
    if copies == 1:
        assert len(convert(mill, spec).split_of("tag")) == 40
    else:
        with pytest.raises(CheckError, match=r"the rows that steps.0. join makes of one row.*`splits.key`"):
            mill.build(spec)


def test_a_default_key_after_a_function_that_repeats_rows_is_refused(mill):
    steps = [python_step(mill, "return batch.take([*range(len(batch))] * 2)"), {"dedupe": "text"}]
    with pytest.raises(CheckError, match=r"the rows that steps.0. python makes of one row.*`splits.key`"):
        convert(mill, texts_spec(mill, 5, steps))


def test_a_key_made_of_overlapping_windows_of_a_text_is_refused(mill):
    spec = texts_spec(mill, 5, [tokenize("text", "ids", "v", max_length=4, every=2)])
    spec |= {"vocabularies": {"v": {"tokenizer": "characters", "tokens": ["<unk>", "x"]}}, "features": {"ids": INTS}}
    with pytest.raises(SpecError, match=r"the splits are decided after steps.0. tokenize"):
        mill.build(spec | {"splits": {**HALVES, "key": "ids"}})
