"""Pickles: what loads, what is rejected, and that an untrusted one runs nothing."""

import collections
import datetime
import decimal
import fractions
import gzip
import os
import pickle
import random
import types
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recordmill.schemas import InputError
from recordmill.transforms.runtime import offload
from recordmill.transforms.sources.formats.pickle import safe
from recordmill.transforms.sources.formats.pickle.frames import FRAMES
from support.direct import convert
from support.sources import read_source

OLD = Path(__file__).with_name("pickles")
NAN = float("nan")


def dumped(*values, protocol=None):
    return b"".join(pickle.dumps(value, protocol) for value in values)


def read(mill, content, use=(), name="in.pickle", **source):
    return read_source(mill.write(name, content), use or source.get("columns", ()), format="pickle", **source)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


IDS, TEXTS = [[1, 2], [], [70000]], ["a", "李", ""]
ROWS = [{"ids": ids, "text": text} for ids, text in zip(IDS, TEXTS, strict=True)]
PARALLEL = {
    "a dump each": dumped(IDS, TEXTS),
    "a tuple": dumped((IDS, TEXTS)),
    "a list": dumped([IDS, TEXTS]),
    "protocol 0": dumped(IDS, TEXTS, protocol=0),
    "arrays": dumped([np.array(ids) for ids in IDS], np.array(TEXTS)),
    "objects": dumped(np.array(IDS, object), np.array(TEXTS, np.dtypes.StringDType())),
    "series": dumped((pd.Series(IDS), pd.Series(TEXTS))),
}
NAMED = {
    "dicts": dumped(ROWS),
    "dicts in several dumps": dumped(ROWS[:1], [], ROWS[1:2], ROWS[2:]),
    "a dict": dumped({"ids": IDS, "text": TEXTS}),
    "a defaultdict": dumped(collections.defaultdict(list, ids=IDS, text=tuple(TEXTS)), protocol=2),
    "a frame": dumped(pd.DataFrame(ROWS, index=[7, 8, 9])),
    "frames": dumped(pd.DataFrame(ROWS)[:2], pd.DataFrame(ROWS)[2:], protocol=5),
}


@pytest.mark.parametrize("kind", [*PARALLEL, *NAMED])
def test_layouts(mill, monkeypatch, kind):
    monkeypatch.setattr("recordmill.transforms.sources.formats.pickle.reader._STEP_BYTES", 1)
    content, source = (NAMED[kind], {}) if kind in NAMED else (PARALLEL[kind], {"columns": ["ids", "text"]})
    for found in (read(mill, content, **source), read(mill, gzip.compress(content), name="in.gz", **source)):
        assert (found.rows, found.lines, found.rejects) == (ROWS, [1, 2, 3], [])
        assert len({batch.columns["ids"].type for batch in found.batches}) == 1


def test_kernel_and_unpickler_share_a_file_in_small_batches(mill, tiny_pieces):
    columns = {"text": [str(row) for row in range(300)], "ids": [[row] * (row % 5) for row in range(300)]}
    columns |= {"some": [row or None for row in range(300)], "score": [row / 2 for row in range(300)]}
    found = read(mill, dumped(*columns.values()), columns=list(columns))
    assert {name: found[name] for name in columns} == columns
    assert len(found.batches) > 50


PARIS = datetime.datetime(2024, 6, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
VALUES = {
    "big integers": ([9007199254740993, None, NAN], [9007199254740993, None, None]),
    "numbers": ([1, 0.5, True, np.float32(2), np.uint8(3)], [1.0, 0.5, 1.0, 2.0, 3.0]),
    "flags": ([True, np.False_], [True, False]),
    "missing text": (["a", NAN, np.str_("b"), pd.NA], ["a", None, "b", None]),
    "bytes": ([b"\xff", bytearray(b"a"), b""], [b"\xff", b"a", b""]),
    "collections": ([(1, 2), {30, 4}, frozenset(), collections.deque([5]), NAN], [[1, 2], [4, 30], [], [5], None]),
    "dicts": ([collections.OrderedDict(x=1), {"y": "a"}, None], [{"x": 1, "y": None}, {"x": None, "y": "a"}, None]),
    "counts": ([collections.Counter("aa")], [[{"key": "a", "value": 2}]]),
    "moments": ([PARIS, datetime.date(2024, 1, 2)], [datetime.datetime(2024, 6, 1, 10), datetime.datetime(2024, 1, 2)]),
    "dates": ([datetime.date(2024, 1, 2)], [datetime.date(2024, 1, 2)]),
    "numpy dates": ([np.datetime64("2024-01-02", "ns"), np.datetime64("NaT")], [datetime.datetime(2024, 1, 2), None]),
    "decimals": ([decimal.Decimal("0.10"), 2], [decimal.Decimal("0.10"), 2]),
    "matrices": ([np.eye(2, dtype=">f4"), np.ones((1, 2))], [[[1, 0], [0, 1]], [[1, 1]]]),
    "by column": (np.arange(4).reshape(2, 2).T, [[0, 2], [1, 3]]),
    "transposed": (np.arange(8).reshape(2, 2, 2).transpose(1, 0, 2), [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
    "records": (np.array([(1, "a")], [("x", "i2"), ("y", "O")]), [{"x": 1, "y": "a"}]),
    "mixed integer arrays": ([np.array([2**53 + 1], np.uint64), np.array([-1])], [[2**53 + 1], [-1]]),
    "nothing": ([None, None], [None, None]),
}


@pytest.mark.parametrize("kind", VALUES)
def test_values(mill, kind):
    values, expected = VALUES[kind]
    for protocol in (0, 2, 5):
        found = read(mill, dumped(values, protocol=protocol), columns=["a"])
        assert (found["a"], found.rejects) == (expected, [])


@pytest.mark.parametrize("path", sorted(OLD.glob("pandas-*.pickle")), ids=lambda path: path.stem)
def test_frames_of_every_pandas(path):
    expected = {
        "key": ["k1", "k2", "k3"],
        "int": [1, 2, 9007199254740993],
        "float": [0.5, 1.5, 2.5],
        "other int": [4, 5, 6],
        "flag": [True, False, True],
        "object": ["a", None, "c"],
        "category": ["x", None, "y"],
        "grade": [10, 20, None],
        "when": [datetime.datetime(2024, 1, 2, 3, 4, 5), None, datetime.datetime(1999, 12, 31)],
        "zoned": [datetime.datetime(2024, 6, day, 10) for day in (1, 2, 3)],
        "took": [datetime.timedelta(seconds=1), datetime.timedelta(seconds=2), None],
        "nullable": [9007199254740993, None, 3],
        "maybe": [True, None, False],
        "string": ["p", None, "r"],
        "mixed": [datetime.datetime(2020, 1, 1), None, None],
        "vector": [[0, 1], [], None],
    } | ({"arrow": ["u", None, "w"]} if path.stem >= "pandas-1.5" else {})
    found = read_source(path, expected, format="pickle")
    assert {name: found[name] for name in expected} == {name: values * 3 for name, values in expected.items()}


def test_frames_with_several_levels_and_arrow_columns(mill):
    frame = pd.DataFrame({"k": ["a", "b"], "day": pd.date_range("2024-01-01", periods=2), "v": [1, 2]})
    grouped = frame.groupby(["k", "day"]).agg({"v": ["sum"]})
    assert read(mill, dumped(grouped)).rows[1] == {"k": "b", "day": datetime.datetime(2024, 1, 2), "v_sum": 2}
    arrow = frame.convert_dtypes(dtype_backend="pyarrow")[1:]
    assert read(mill, dumped(arrow)).rows == [{"k": "b", "day": datetime.datetime(2024, 1, 2), "v": 2}]


@pytest.mark.parametrize("trusted", [False, True])
def test_python_2(mill, trusted):
    content = (OLD / "python-2.pickle").read_bytes() + (dumped([], protocol=0)[:-1] + b"cos\ngetcwd\n0.") * trusted
    assert read(mill, content, trusted=trusted).rows[:2] == [
        {
            "text": "café",
            "raw": b"\xff\xd8",
            "matrix": [-1.5, 200],
            "when": datetime.datetime(2019, 12, 31, 23, 59, 59, 999999),
            "scalar": -200,
        },
        {"text": "plain", "raw": b"\0", "matrix": [3, 4], "when": None, "scalar": 2**40},
    ]


@pytest.mark.parametrize(
    ("values", "reason", "message"),
    [
        ([1, "x", 3], "wrong_type", "a: expected a number, found 'x' (str)"),
        ([1, 2**63, 3], "out_of_range", "a: 9223372036854775808 is outside the range of int64"),
        ([0.5, 2**53 + 1, 3], "out_of_range", "would lose digits"),
        ([[1], [2, "x"], [3]], "wrong_type", "found 'x'"),
        ([[1], 2, [3]], "wrong_type", "expected a list, found 2"),
        (["a", {"b": [1]}, "c"], "wrong_type", "expected text"),
    ],
)
def test_a_value_that_does_not_fit_costs_only_its_row(mill, values, reason, message):
    found = read(mill, dumped(values, [7, 8, 9]), columns=["a", "b"])
    assert (found["a"], found.reasons) == (values[::2], [(2, reason)])
    assert message in found.rejects[0]["message"]
    assert found.rejects[0]["row"] == {"a": values[1], "b": 8}
    assert read(mill, dumped(values, [7, 8, 9]), ["b"], columns=["a", "b"])["b"] == [7, 8, 9]


def test_an_item_that_is_no_dict(mill):
    found = read(mill, dumped([{"a": 1}, "x", {"a": 2, "b": 3}]), ["a"])
    assert (found["a"], found.reasons, found.rejects[0]["row"]) == ([1, 2], [(2, "wrong_type")], "x")


def endless():
    (items := []).extend([items])
    return items


def bomb():
    items = [0] * 5000
    return [[items] * 5000] * 5


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (dumped([1], [2]), "abc", "holds 2 dumps, but `columns` names 3"),
        (dumped([1], [2], ["x"], [4]), "ab", "holds 4 dumps, but `columns` names 2"),
        (dumped([(1, 2), (3, 4)]), "ab", "holds 1 dump, but `columns` names 2"),
        (dumped(([1], [2])), "abc", "a tuple of 2 items, but `columns` names 3"),
        (dumped([1, 2], ["x"]), "ab", "a has 2, b has 1"),
        (dumped({"a": [1, 2], "b": [1]}), "", "a has 2, b has 1"),
        (dumped([1], [2, 3])[:-3], "ab", "truncated after 1 whole dump"),
        (dumped([1], 5), "ab", "dump 2 is of type int"),
        (dumped({"a": [1]}), "a", "leave out `columns`"),
        (dumped([1, 2]), "", "name them in `columns`"),
        (dumped({"a": 1}), "", "its 'a' is of type int"),
        (dumped({"a": [1], "b": [1]}, {"c": [1]}), "", "unknown column 'a'"),
        (dumped(pd.DataFrame([[1, 2, 3]], columns=list("aab"))), "", "two columns named 'a'"),
        (b"name,label\n", "", "cannot be read as a pickle"),
        (dumped(endless()), "a", "hold themselves"),
        (dumped(bomb()), "a", "repeat each other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_input_stops_the_build(mill, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(mill, content, list(columns or "ab"), **({"columns": list(columns)} if columns else {}))


def test_every_truncation_is_an_error(mill):
    rng, content = random.Random(1), dumped(pd.DataFrame(ROWS), protocol=2)
    for end in rng.sample(range(1, len(content)), 40):
        with pytest.raises(InputError, match="truncated"):
            read(mill, content[:end])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (dumped([Call(os.mkdir, ("made",))]), "posix.mkdir"),
        (dumped([Call(eval, ("1",))], protocol=2), "__builtin__.eval"),
        (dumped([Call(getattr, (dict, "fromkeys"))]), "builtins.getattr"),
        (dumped([Call(np.load, ("made",))]), "numpy.load"),
        (dumped([Call(pd.read_pickle, ("made",))]), "pandas.read_pickle"),
        (b"\x80\x04cpandas\nDataFrame.eval\n.", "pandas.DataFrame.eval"),
        (b"c_codecs\nencode\n(Va\nVidna\ntR.", "_codecs.encode"),
        (b"cfunctools\npartial\n(cbuiltins\nlist\ntR.", "functools.partial"),
        (b"(Vmade\nios\nmkdir\n.", "os.mkdir"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_code_is_refused_by_name(mill, monkeypatch, content, name):
    monkeypatch.chdir(mill.folder)
    with pytest.raises(InputError, match=f"asks for '{name}'.*`trusted: true`"):
        read(mill, content, columns=["a"])
    assert not (mill.folder / "made").exists()


def test_bytes_never_become_pointers(mill):
    pointers = b"A" * 8
    for value in (
        Call(np.ndarray, ((1,), np.dtype(object), pointers)),
        Call(np._core.numeric._frombuffer, (pointers, np.dtype(object), (1,), "C")),
        [Call(np._core.multiarray.scalar, (np.dtype([("a", "O")]), pointers))],
    ):
        with pytest.raises(InputError, match="cannot be read as a pickle"):
            read(mill, dumped(value), columns=["a"])


def test_no_allowed_name_is_the_real_thing_or_can_be_altered(mill):
    for stand in (safe.PLAIN | FRAMES).values():
        assert stand is None or isinstance(stand, safe.Function) or issubclass(stand, safe.Stored)
    for name in ("collections\nCounter", "pandas\nDataFrame"):
        with pytest.raises(InputError, match="cannot be read as a pickle"):
            read(mill, f"c{name}\n(N(Vbuild\nNdtb.".encode())


def test_a_trusted_pickle_may_hold_anything(mill):
    examples = [types.SimpleNamespace(ids=np.array([row]), odd=fractions.Fraction(1, 2)) for row in range(2)]
    assert read(mill, dumped(examples), ["ids"], trusted=True)["ids"] == [[0], [1]]
    assert read(mill, dumped(examples), ["odd"], trusted=True).reasons == [(1, "wrong_type"), (2, "wrong_type")]
    columns = {
        "bin": pd.cut([1, 9], [0, 5]),
        "n": pd.array([1, None]),
        "t": ["a", None],
        "c": pd.Categorical(["x"] * 2),
    }
    frame = pd.DataFrame(columns, pd.period_range("2024-01", periods=2, freq="M", name="month"))
    assert read(mill, dumped(frame), trusted=True).rows == [
        {"month": "2024-01", "bin": "(0.0, 5.0]", "n": 1, "t": "a", "c": "x"},
        {"month": "2024-02", "bin": None, "n": None, "t": None, "c": "x"},
    ]
    with pytest.raises(InputError, match=r"cannot be imported here .*no_such_module"):
        read(mill, b"cno_such_module\nExample\n.", trusted=True)


def test_a_large_file_is_loaded_in_a_helper_and_not_to_plan(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.sources.formats.pickle.reader._PEEK_BYTES", 10)
    monkeypatch.setattr(offload, "MIN_OFFLOAD_BYTES", 0)
    monkeypatch.setattr(safe.SafeUnpickler, "load", None)
    mill.write("in.pickle", dumped([{"a": 1}, {"a": "x"}, {"a": 3}]))
    with offload.helper_processes():
        built = convert(mill, {"source": {"format": "pickle", "path": "in.pickle"}, "features": {"a": "int64"}})
    assert (built.values("a"), built.reasons) == ([1, 3], [(2, "wrong_type")])


def test_real_files(mill, data):
    path = data / "pickle/ind.cora.y"
    source = {"format": "pickle", "path": str(path), "columns": ["label"]}
    built = convert(mill, {"source": source, "features": {"label": {"type": "int64", "shape": [7]}}})
    assert built.column("label") == np.frombuffer(path.read_bytes()[-3923:-3], "<i4").reshape(140, 7).tolist()
    with pytest.raises(InputError, match=r"scipy\.sparse\.csr\.csr_matrix"):
        read_source(data / "pickle/ind.cora.x", format="pickle", columns=["a"])
