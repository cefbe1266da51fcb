"""Pickles that hold other things beside the data, and files that are mistaken for pickles."""

import fractions
import io
import os
import pickle
import re
import types
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
import yaml

from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas import InputError
from support.direct import convert
from support.sources import read_source

COLUMNS = {"x": [[1, 2], [3], []], "y": [7, 8, 9]}
FRAME = pd.DataFrame(COLUMNS)
ROWS = FRAME.to_dict("records")
PAIR = tuple(COLUMNS.values())
OBJECT = types.SimpleNamespace(third=fractions.Fraction(1, 3))
WORDS = {"ids": {"a": 0, "b": 1, "c": 2, "d": 3}}


def dumped(*values, protocol=None):
    return b"".join(pickle.dumps(value, protocol) for value in values)


def read(mill, content, use=("x", "y"), **source):
    return read_source(mill.write("in.pkl", content), use, format="pickle", **source)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("dumps", "source"),
    [
        ([FRAME, np.arange(2), (2, 2, 3)], {"at": 0}),
        ([OBJECT, ROWS, 5], {"at": 1}),
        ([FRAME], {"at": 0}),
        ([(COLUMNS, WORDS)], {"at": 0}),
        ([[OBJECT, FRAME]], {"at": 1}),
        ([{"train": ROWS, "encoder": OBJECT}], {"at": "train"}),
        ([{b"train": ROWS}], {"at": [0, "train"]}),
        ([{0: ROWS, 1: []}], {"at": 0}),
        ([{"rows": ROWS[:1], "n": 1}, {"rows": ROWS[1:], "n": 2}], {"at": "rows"}),
        ([5, {"folds": [None, PAIR]}], {"at": [1, "folds", 1], "columns": ["x", "y"]}),
        ([(PAIR, ([[0]], [0]))], {"at": 0, "columns": ["x", "y"]}),
    ],
)
def test_at_finds_the_data(mill, dumps, source, trusted):
    found = read(mill, dumped(*dumps), trusted=trusted, **source)
    assert (found.rows, found.lines) == (ROWS, [1, 2, 3])


@pytest.mark.parametrize(
    ("dumps", "source", "message"),
    [
        ([FRAME, np.arange(2)], {}, "say which with `at`"),
        ([{"train": FRAME}], {}, "say which with `at`"),
        ([FRAME, FRAME], {"at": 2}, "holds 2 dumps, but `at` asks for dump 2"),
        ([(FRAME, 1)], {"at": 2}, "has 2 items, which count from 0"),
        ([{"train": FRAME}], {"at": "trian"}, "unknown key 'trian'"),
        ([{"train": 5}], {"at": ["train", "x"]}, "dump 1['train'] is of type int, so `at` finds no 'x'"),
        ([{"train": [1, 2, 3]}], {"at": "train", "columns": ["x", "y"]}, "leads to 1 column, but `columns` names 2"),
        ([(FRAME, OBJECT)], {"at": 1}, "asks for 'types.SimpleNamespace'"),
        ([{"x": OBJECT, "y": [1]}], {}, "asks for 'types.SimpleNamespace'"),
        ([[{"x": print, "y": 1}]], {}, "asks for 'builtins.print'"),
        ([[{"x": {fractions.Fraction(1, 2): 1}, "y": 1}]], {}, "asks for 'fractions.Fraction'"),
    ],
)
def test_what_at_cannot_find_is_explained(mill, dumps, source, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(mill, dumped(*dumps), **source)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_unused_keys_may_hold_anything_and_run_nothing(mill, protocol):
    made = mill.folder / "made"
    (endless := []).append(endless)
    others = {
        "train": [0, 2],
        "test": [1, 0],
        "valid": np.arange(2),
        "object": OBJECT,
        "objects": [OBJECT] * 3,
        "endless": [endless] * 3,
        "filled": Call(os.mkdir, (str(made),), {"state": 1}, iter([1]), iter([("key", 1)])),
        "function": print,
    }
    assert read(mill, dumped(others | COLUMNS, protocol=protocol)).rows == ROWS
    assert read(mill, dumped([row | {"object": OBJECT} for row in ROWS], protocol=protocol)).rows == ROWS
    assert not made.exists()


def test_a_frame_may_have_unused_columns_of_other_types(mill):
    frame = FRAME.assign(bin=pd.cut([1, 2, 9], [0, 5]), month=pd.period_range("2024-01", periods=3, freq="M"))
    assert read(mill, dumped(frame)).rows == ROWS
    for name in ("bin", "month"):
        with pytest.raises(InputError, match="trusted: true"):
            read(mill, dumped(frame), [name])


def test_the_keys_that_the_spec_uses_set_the_rows(mill):
    content = {"texts": ["a", "b", "c"], "info": [{"label": n} for n in (0, 1, 0)], "train": [0, 2], "test": [1, 3]}
    spec = {
        "source": {"format": "pickle", "path": mill.write("in.pkl", dumped(content)).name},
        "steps": [{"derive": {"label": "info.label"}}],
        "features": {"texts": "string", "label": "int64"},
    }
    outcome = convert(mill, spec)
    assert (outcome.values("texts"), outcome.values("label")) == (["a", "b", "c"], [0, 1, 0])
    assert read(mill, dumped(content), ["train"])["train"] == [0, 2]


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, dumped(ROWS))
    return content.getvalue()


JOBLIB = b"\x80\x02}X\x01\x00\x00\x00xcjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x03\xff\xff\xff\x01\x00"


@pytest.mark.parametrize("source", [{}, {"trusted": True}, {"columns": ["x", "y"]}])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOBLIB, "was written by joblib.dump"),
        (zlib.compress(JOBLIB, 3), "from joblib.dump"),
        (zipped("model/data.pkl"), "was written by torch.save"),
        (dumped(0x1950A86A20F9469CFC6C, 1001, protocol=2), "was written by torch.save"),
        (zipped("x.npy"), "use `format: npz`"),
    ],
)
def test_other_formats_are_named(mill, content, message, source):
    with pytest.raises(InputError, match=message):
        read(mill, content, **source)


def test_a_sparse_matrix_is_named(data):
    with pytest.raises(InputError, match="holds a SciPy sparse matrix"):
        read_source(data / "pickle/ind.cora.x", ["x"], format="pickle", columns=["x"])
    with pytest.raises(InputError, match="holds a SciPy sparse matrix"):
        draft_spec(str(data / "pickle/ind.cora.x"), "pickle")


@pytest.mark.parametrize(
    ("dumps", "at", "left_out"),
    [
        ([(COLUMNS, WORDS)], 0, "[item 1]"),
        ([[WORDS, COLUMNS]], 1, "[item 0]"),
        ([FRAME, np.arange(2), (2, 2, 2, 3, 4, 5, 6)], 0, "[dump 1, dump 2]"),
        ([OBJECT, ROWS], 1, "[dump 0]"),
        ([{"test": FRAME[:1], "train": FRAME, "labels": ["a", "b"]}], "train", "[test, labels]"),
        ([{"data": (PAIR, ([[0]], [0]))}], ["data", 0], "[item 1]"),
        ([COLUMNS | {"train": [0, 2], "object": OBJECT}], None, "[train, object]"),
        ([[row | {"object": OBJECT} for row in ROWS]], None, "[object]"),
        ([ROWS[:1], [], ROWS[1:]], None, None),
        ([tuple(ROWS)], None, None),
    ],
)
def test_init_finds_the_data_and_names_the_rest(mill, dumps, at, left_out):
    text = draft_spec(str(mill.write("in.pkl", dumped(*dumps)))).text()
    spec = yaml.safe_load(text)
    assert spec["source"].get("at") == at
    assert f" rows: {left_out[1:-1]}." in text if left_out else "Left out" not in text
    assert [list(record.values()) for record in convert(mill, spec).records] in (
        [[row["x"], [row["y"]]] for row in ROWS],
        [[[row["y"]], row["x"]] for row in ROWS],
    )
