"""The `join` step."""

import pytest

from recordmill.schemas import CheckError, SpecError
from support.direct import convert
from support.specs import csv_source
from support.steps import run


def join(mill, features, right="id,label\n3,c\n1,a\n3,d\n,e\n", types=None, **options):
    mill.write("right.csv", right)
    source = {"format": "csv", "path": "right.csv", "types": {"id": "int64"} if types is None else types}
    return run(mill, [{"join": {"source": source, "key": {"n": "id"}, **options}}], features)


def joining(mill, theirs, **options):
    right = csv_source(mill, "k,who", theirs, "right.csv")
    return {
        "source": csv_source(mill, "k,n", [("", 1), ("x", 2), ("001", 3)]),
        "steps": [{"join": {"source": right, "key": "k", **options}}],
        "features": {"n": "int64", "who": {"type": "string", "default": "nobody"}},
    }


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


def test_a_join_needs_a_split_key(mill):
    steps = [{"join": {"source": {"format": "csv", "path": "in.csv"}, "key": "word", "prefix": "r_"}}]
    with pytest.raises(SpecError, match="`key` is required"):
        run(mill, steps, {"n": "int64"}, splits={"fractions": {"a": 0.5, "b": 0.5}})


@pytest.mark.parametrize("broadcast_bytes", [0, 1 << 20])
def test_a_row_without_a_match_is_rejected_unless_how_says_otherwise(mill, monkeypatch, broadcast_bytes):
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", broadcast_bytes)
    theirs = [("", "a"), ("", "b"), ("x", "c"), ("1", "d")]
    with pytest.raises(CheckError, match=r"has no match; give the join `how: inner`"):
        mill.build(joining(mill, theirs))
    outcome = convert(mill, joining(mill, theirs))
    assert outcome.values("who") == ["c"]
    assert [(reject["row"], reject["reason"]) for reject in outcome.rejects] == [
        (",1", "no_match"),
        ("001,3", "no_match"),
    ]
    inner, left = (convert(mill, joining(mill, theirs, how=how)) for how in ("inner", "left"))
    assert (inner.values("who"), inner.rejects) == (["c"], [])
    assert (left.values("who"), left.rejects) == (["nobody", "c", "nobody"], [])


@pytest.mark.parametrize("theirs", [[], [("other", "a")]])
def test_a_left_join_may_match_nothing(mill, theirs):
    spec = joining(mill, theirs, how="left")
    spec["steps"].append({"filter": "who IS NULL"})
    assert mill.build(spec).column("n") == [[1], [2], [3]]
