"""The files that give a vocabulary, and the one that a dataset lists it in."""

import collections
import json
import pickle
import re

import numpy as np
import pytest

from recordmill.schemas import SpecError
from support.direct import convert


def look_up(mill, vocabulary, values=("b", "é", "7")):
    mill.write("in.csv", "n,value\n" + "".join(f'1,"{value}"\n' for value in values))
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "vocabularies": {"v": vocabulary},
        "steps": [{"lookup": {"from": "value", "to": "id", "vocabulary": "v"}}],
        "features": {"id": "int64"},
    }
    return convert(mill, spec)


IDS = {"é": 4, "b": 1, "7": 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.json", json.dumps(IDS)),
        ("v.JSON", json.dumps(IDS, ensure_ascii=False).encode("utf-8-sig")),
        ("v.json", json.dumps(["w", "b", "7", "x", "é"])),
        ("v.pkl", pickle.dumps(IDS, 0)),
        ("v.dict", pickle.dumps(collections.defaultdict(int, IDS))),
        ("v.pkl", pickle.dumps({"é".encode(): np.int64(4), np.str_("b"): 1, np.int32(7): 2})),
    ],
)
def test_a_mapping_gives_its_own_ids(mill, name, content):
    mill.write(name, content)
    outcome = look_up(mill, {"file": name})
    assert (outcome.values("id"), len(outcome.tokens("v"))) == ([1, 4, 2], 5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.json", '{"a": 0, "b": 0}', "gives the id 0 to both 'a' and 'b'"),
        ("v.json", '{"a": 0, "a": 1}', "'a' is given twice, as id 0 and id 1"),
        ("v.json", '{"0": "a"}', "maps '0' to 'a'"),
        ("v.json", '{"a": -1}', "a whole number from 0"),
        ("v.json", '{"a": 99999999999}', "may be unused"),
        ("v.json", '{"\\ud800": 0}', "not UTF-8 text"),
        ("v.json", "{}", "has no tokens"),
        ("v.json", '{"a": 0,\n', "is not valid JSON"),
        ("v.pkl", pickle.dumps(({"a": 0}, {0: "a"})), "neither a mapping"),
        ("v.pkl", pickle.dumps({("a", "b"): 0}), "a token of type tuple"),
        ("v.pkl", pickle.dumps({"a": 0}) * 2, "more than one dump"),
        ("v.pkl", pickle.dumps({"a": 0})[:-3], "cannot be read as a pickle"),
        ("v.pkl", pickle.dumps(print), "asks for 'builtins.print'"),
    ],
)
def test_a_bad_mapping_is_explained(mill, name, content, message):
    mill.write(name, content)
    with pytest.raises(SpecError, match=re.escape(message)):
        look_up(mill, {"file": name})


def test_a_token_that_no_line_can_hold_warns(mill):
    [warning] = look_up(mill, {"tokens": ["", "A", "B"]}, ["A", "", "B"]).warnings
    assert warning.startswith("vocabularies/v.txt cannot hold the empty token (id 0), so")
    [warning] = look_up(mill, {}, ["A", "b\nc", "d\ne"]).warnings
    assert "the token 'b\\nc' (id 1) and 1 more" in warning
    assert look_up(mill, {}).warnings == []
