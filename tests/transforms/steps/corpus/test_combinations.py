"""`sources`, `near_dedupe` and `decontaminate` among the other steps, in builds that are cut finely."""

import random

import pytest

from recordmill.schemas import SpecError
from support.corpora import dropped_of, text_of, texts_source
from support.direct import convert

TEXTS = [text_of(random.Random(seed), 40) for seed in range(12)]
NEAR = {"near_dedupe": {"from": "text"}}
IDS = {"type": "int64", "shape": [-1]}


@pytest.fixture
def sources(mill):
    """Rows 0 to 11 are distinct, and rows 100 to 111 repeat them with a word added."""
    mill.write("b.csv", "id,body\n" + "".join(f"{n + 100},{text} too\n" for n, text in enumerate(TEXTS)))
    second = {"format": "csv", "path": "b.csv", "types": {"id": "int64"}, "steps": [{"derive": {"text": "body"}}]}
    return {"a": texts_source(mill, "a.jsonl", TEXTS), "b": second}


def ids_of(mill, sources, steps, **more):
    spec = {"sources": sources, "steps": steps, "features": {"id": "int64"}, **more}
    built = mill.build(spec, workers=2)
    assert built.records() == convert(mill, spec).records
    assert len(dropped_of(built)) == sum(
        step["filtered"] for step in built.manifest["steps"] if step["name"].endswith(("near_dedupe", "decontaminate"))
    )
    return [value for [value] in built.column("id")]


def test_a_row_that_is_gone_before_the_step_does_not_take_its_copy_along(mill, sources, tiny_pieces):
    steps = [{"filter": "id <> 0"}, {"require": "id <> 1"}]
    steps += [{"derive": {"unused": "(CASE WHEN id = 2 THEN 'x' ELSE '1' END)::INT"}}, NEAR]
    assert ids_of(mill, sources, steps, checks={"max_rejected": 2}) == [*range(3, 12), 100, 101, 102]


def test_after_shuffles_a_function_and_a_join(mill, sources, tiny_pieces):
    mill.write("f.py", "def twice(batch):\n    return batch.take(sorted(list(range(len(batch))) * 2))\n")
    mill.write("tags.csv", "_source,tag\na,x\na,y\nb,z\n")
    join = {"join": {"source": {"format": "csv", "path": "tags.csv"}, "key": "_source"}}
    assert ids_of(mill, sources, [{"dedupe": "id"}, {"python": "f.py:twice"}, join, NEAR]) == list(range(12))


def test_the_lists_of_a_group_are_compared_as_one_text(mill, sources, tiny_pieces):
    steps = [
        {"derive": {"id": "id // 4"}},
        {"group": {"by": "id"}},
        {"near_dedupe": {"from": "text", "similarity": 0.6}},
    ]
    assert ids_of(mill, sources, steps) == [0, 1, 2]


def test_several_of_these_steps_around_a_counted_vocabulary(mill, sources, tiny_pieces):
    def against(name, texts):
        return {"decontaminate": {"from": "text", "source": texts_source(mill, name, texts)}}

    steps = [
        against("first.jsonl", TEXTS[:1]),
        {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}},
        {"filter": "len(ids) > 40 OR id > 3"},
        NEAR,
        against("second.jsonl", TEXTS[-1:]),
        {"near_dedupe": {"from": "_source"}},
    ]
    assert ids_of(mill, sources, steps, vocabularies={"words": {"tokenizer": "words"}}) == [4, 101]


def test_the_rows_need_their_splits_first(mill, sources):
    spec = {"sources": sources, "steps": [NEAR, {"derive": {"key": "id % 7"}}], "features": {"id": "int64"}}
    with pytest.raises(SpecError, match="near_dedupe: the rows have no splits yet"):
        convert(mill, {**spec, "splits": {"fractions": {"train": 0.5, "test": 0.5}, "key": "key"}})


def test_packed_splits_hold_each_text_once(mill, sources):
    steps = [NEAR, {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}]
    steps.append({"pack": {"columns": ["ids"], "length": 41, "how": "whole"}})
    spec = {"sources": sources, "vocabularies": {"words": {"tokenizer": "words"}}, "steps": steps}
    found = convert(mill, {**spec, "features": {"ids": IDS}, "splits": {"fractions": {"train": 0.7, "test": 0.3}}})
    assert len(found.splits["train"]) + len(found.splits["test"]) == 12
    assert found.splits["train"] and found.splits["test"]


@pytest.mark.parametrize("kind", ["near_dedupe", "decontaminate"])
def test_packed_rows_have_no_lines_to_name(mill, sources, kind):
    options = {"from": "words"} | ({"source": sources["a"], "column": "text"} if kind == "decontaminate" else {})
    steps = [{"derive": {"words": "string_split(text, ' ')"}}]
    steps += [{"pack": {"columns": ["words"], "length": 40, "how": "concatenate"}}, {kind: options}]
    spec = {"sources": sources, "steps": steps, "features": {"words": {"type": "string", "shape": [40]}}}
    with pytest.raises(SpecError, match=rf"line 1: steps\[2\].{kind}: .* put it before `pack`"):
        convert(mill, spec)


def test_between_two_uses_of_a_vocabulary_it_sees_the_rows_that_the_final_ids_leave(mill):
    """Only the counts of `other` bring `pear` into the vocabulary, and only then do its rows reach the steps."""
    pears = " ".join(["pear"] * 9)
    rows = [("fig fig fig", pears), ("pear", "a"), ("pear", "b"), ("pear pear", "a"), ("pear kiwi", "c")]
    rows.insert(1, ("fig fig fig fig", "fig"))
    mill.write("a.csv", "id,text,other\n" + "".join(f"{n},{text},{other}\n" for n, (text, other) in enumerate(rows)))
    steps = [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}, {"filter": "ids[1] = 2"}]
    steps += [
        NEAR,
        {"near_dedupe": {"from": "other"}},
        {"tokenize": {"from": "other", "to": "more", "vocabulary": "words"}},
    ]
    spec = {"source": {"format": "csv", "path": "a.csv"}, "vocabularies": {"words": {"tokenizer": "words"}}}
    built = mill.build(spec | {"steps": steps, "features": {"id": "int64", "more": IDS}})
    assert built.tokens("words")[2] == "pear"
    assert built.column("id") == [[2], [5]]
    assert [(row["line"], row["match"]["line"]) for row in dropped_of(built)] == [(5, 4), (6, 4)]


def test_a_row_that_a_fitted_step_rejects_does_not_take_its_copy_along(mill):
    mill.write("a.csv", "id,text,size\n0,a,1\n1,b,2\n2,b,2\n3,c,3\n")
    steps = [{"scale": {"from": "size", "to": "z", "how": "range"}}]
    steps += [{"derive": {"level": "(CASE WHEN id = 1 THEN z + 1000 ELSE z END)::TINYINT"}}, NEAR]
    source = {"format": "csv", "path": "a.csv", "types": {"id": "int64", "size": "float32"}}
    spec = {"source": source, "steps": steps, "features": {"id": "int64", "level": "int64"}}
    found = convert(mill, spec | {"checks": {"max_rejected": 1}})
    assert ([line for line, _ in found.reasons], found.values("id")) == ([3], [0, 2, 3])


def test_resample_between_two_uses_of_a_vocabulary_keeps_its_shares(mill):
    rows = [f"fig,{'pear ' * 9},{kind}" for kind in "xy" * 15] + [f"pear,a,{kind}" for kind in "xxxy" * 5]
    mill.write("a.csv", "\n".join(["text,other,kind", *rows]))
    steps = [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}, {"filter": "ids[1] = 2"}]
    steps.append({"resample": {"by": "kind", "shares": "equal"}})
    steps.append({"tokenize": {"from": "other", "to": "more", "vocabulary": "words"}})
    spec = {"source": {"format": "csv", "path": "a.csv"}, "vocabularies": {"words": {"tokenizer": "words"}}}
    found = convert(mill, spec | {"steps": steps, "features": {"kind": "string", "more": IDS}})
    assert sorted(found.values("kind")) == ["x"] * 5 + ["y"] * 5
