"""These properties of the planner hold for specs that are put together at random, from a seed."""

import random
from dataclasses import replace

import pytest

from recordmill.pipeline.preview import preview
from recordmill.pipeline.specs import resolve_spec
from recordmill.transforms.plan import pruning
from recordmill.transforms.plan.routes import Router
from support.direct import convert
from support.specs import HALVES, INTS, STRINGS, csv_source, lookup, python_step, tokenize


def rows_of(count):
    rng = random.Random(1)
    words = [f"w{int(rng.paretovariate(0.5)) % 60}" for _ in range(4000)]
    return [
        (
            n,
            f"u{rng.randrange(3 + n // 4)}",
            " ".join(rng.sample(words, rng.randrange(5))),
            f"{n % 9}.15",
            "|".join("abc"[: n % 4]),
        )
        for n in range(count)
    ]


def random_spec(mill, seed, rows=80):
    """Return a spec in which each step is there or not, and its features. Every record holds its rows' numbers."""
    rng = random.Random(seed)
    right = csv_source(mill, "user,age", [(f"u{n // 2}", n) for n in range(1, 200) if n % 5], "right.csv")
    function = python_step(mill, "return batch.append_column('made', pc.utf8_upper(batch['user']))")
    choices = [
        ({"derive": {"Size": "len(text)", "spare": "upper(user)"}}, {"Size": "int64"}),
        ({"derive": {"text": "upper(TEXT)"}}, {}),
        ({"filter": "n % 7 <> 3"}, {}),
        ({"require": "n % 11 <> 5"} if seed % 2 else {"filter": "price <> 1"}, {}),
        ({"explode": "tags"}, {"tags": "string"}),
        ({"dedupe": ["user", "price"]}, {}),
        ({"join": {"source": right, "key": "user", "how": rng.choice(["left", "inner"])}}, {}),
        (lookup("user", "uid", "users"), {"uid": "int64"}),
        (tokenize("text", "ids", "words", min_length=rng.randrange(2)), {"ids": INTS}),
        (function, {"made": "string"}),
    ]
    chosen = rng.sample(choices, rng.randrange(1, 7))
    steps = [step for step, _ in chosen]
    features = {name: kind for _, some in chosen for name, kind in some.items() if rng.random() < 0.8}
    features |= {"n": "int64", **rng.choice([{}, {"price": "float32"}])}
    keys = ["user", ["user", "price"], *(["uid"] if "uid" in features else [])]
    if rng.random() < 0.4:
        steps += [{"group": {"by": "user", "order_by": "n"}}, lookup("text", "texts", "texts")]
        features = {"n": INTS, "texts": INTS, **({"tags": STRINGS} if "tags" in features else {})}
    if not any("join" in step for step in steps):
        keys += [None, None]
    return {
        "source": csv_source(mill, "n,user,text,price,tags", rows_of(rows), types={"n": "int64"}, lists={"tags": "|"}),
        "vocabularies": {
            "users": {"order": "frequency"},
            "words": {"tokenizer": "whitespace", "size": 9},
            "texts": {"unknown": "token"},
        },
        "steps": steps,
        "features": features,
        "splits": {**HALVES, "key": rng.choice(keys)},
        "checks": {"max_rejected": "100%" if seed % 2 else 0},
    }


def content(outcome):
    return (
        outcome.splits,
        outcome.rejects,
        outcome.stages,
        {name: outcome.tokens(name) for name in outcome.vocabularies},
    )


def splits_of_rows(outcome):
    return {n: split for split, records in outcome.splits.items() for record in records for n in record["n"]}


@pytest.mark.parametrize("seed", range(40))
def test_pruning_changes_nothing(mill, monkeypatch, seed):
    def keep_everything(branch, last, checks):
        read_plan = replace(branch.read_plan, has_user_function=any(step.is_function for step in branch.steps))
        return replace(branch, read_plan=read_plan)

    spec = random_spec(mill, seed)
    pruned = convert(mill, spec)
    monkeypatch.setattr(pruning, "keep_live_columns", keep_everything)
    monkeypatch.setattr(Router, "_rejecting_steps", lambda router, analysis: -1)  # Every step runs.
    assert content(convert(mill, spec)) == content(pruned)
    assert any(pruned.splits.values())


@pytest.mark.parametrize("seed", range(40, 80))
def test_more_rows_or_a_declared_type_move_no_row(mill, seed):
    before = splits_of_rows(convert(mill, random_spec(mill, seed)))
    spec = random_spec(mill, seed, rows=160)
    spec["source"]["types"] |= {"price": random.Random(seed).choice(["float32", "float64", "string"]), "user": "string"}
    after = splits_of_rows(convert(mill, spec))
    # A training row may give way to a held-out copy in `dedupe`.
    gone = "test" if any("dedupe" in step for step in spec["steps"]) else None
    assert all(after.get(n) == split or (gone and split != gone and n not in after) for n, split in before.items())
    assert before


@pytest.mark.parametrize("seed", range(80, 96))
def test_preview_agrees_with_a_build_in_tiny_pieces(mill, request, seed):
    spec = random_spec(mill, seed)
    found, outcome = preview(resolve_spec(mill.spec(spec)), 10_000), convert(mill, spec)
    request.getfixturevalue("tiny_pieces")
    built = mill.build(spec, workers=2)
    for split, statistics in built.statistics["splits"].items():
        shown = [each.record for each in found.records if each.split == split]
        lists = [
            {name: getattr(value, "tolist", lambda value=value: value)() for name, value in r.items()} for r in shown
        ]
        assert [{name: as_stored(value) for name, value in record.items()} for record in lists] == built.records(split)
        assert statistics["source_rows"] == outcome.statistics[split]["source_rows"]
        assert statistics["tokenized"] == outcome.statistics[split]["tokenized"]
    rows = built.manifest["rows"]
    assert (found.read, found.filtered, found.rejected) == (rows["read"], rows["filtered"], rows["rejected"])
    assert (found.rejects, found.warnings) == (built.rejects, built.manifest["warnings"])


def as_stored(value):
    values = value if isinstance(value, list) else [value]
    return [each.encode() if isinstance(each, str) else each for each in values]
