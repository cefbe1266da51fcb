"""The read budget: `init` reads only the head of a large input, and says so. These tests shrink the limits."""

import gzip
import io
import json
import lzma
import pickle
import random
import re
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from recordmill.pipeline.draft import listing, pandas_index, pickle_heads, sample
from recordmill.pipeline.draft.document import to_dict
from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas.errors import CheckError, InputError
from recordmill.transforms.sources.listing import list_files
from recordmill.transforms.storage import read_budget
from support.direct import convert

PACKERS = {"": bytes, ".gz": gzip.compress, ".xz": lambda b: lzma.compress(b, preset=0), ".zst": zstandard.compress}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(read_budget, "HEAD_MEMBERS", 20)
    monkeypatch.setattr(read_budget, "HEAD_COST", 1 << 20)
    monkeypatch.setattr(listing, "MANY_FILES", 20)
    monkeypatch.setattr(pickle_heads, "SMALL_BYTES", 2000)
    monkeypatch.setattr(pickle_heads, "MAX_OPCODES", 15_000)


def tar_of(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def zip_of(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def numbered(count):
    """Return files of one row each. The last is in a deeper folder than any in the archive's head."""
    return {f"d/{'deep/' * (n == count - 1)}{n:03}.csv": f"n\n{n}\n".encode() for n in range(count)}


@pytest.mark.parametrize("kind", [*PACKERS, "zip", "prefixed zip", "zip64"])
def test_a_draft_from_an_archives_head_builds_every_member(mill, kind, monkeypatch):
    if kind == "zip64":
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 10)
    if kind in PACKERS:
        path = mill.write(f"a.tar{kind}", PACKERS[kind](tar_of(numbered(60))))
    else:
        path = mill.write("a.zip", b"#!stub\n" * (kind == "prefixed zip") + zip_of(numbered(60)))
    draft = draft_spec(str(path))
    assert "from the first 2" in draft.notes[0]
    assert [warning[:22] for warning in draft.warnings] == ["Only the first members"]
    assert convert(mill, draft.text()).values("n") == list(range(60))
    whole = draft_spec(str(path), whole=True)
    assert ("from all 60 rows" in whole.notes[0], whole.warnings) == (True, [])


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".zst"])
def test_a_huge_member_is_unpacked_only_as_far_as_the_sample(mill, suffix, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1)
    entry = tarfile.TarInfo("a.csv")
    entry.size = 900 << 20  # The data ends long before, which only reading on would show.
    path = mill.write(
        f"a.tar{suffix}", PACKERS[suffix](entry.tobuf() + b"n,t\n" + (b"7," + b"x" * 97 + b"\n") * 200_000)
    )
    draft = draft_spec(str(path))
    assert (to_dict(draft.features), len(draft.warnings)) == ({"n": "int64", "t": "string"}, 1)
    with pytest.raises(InputError, match="truncated"):
        draft_spec(str(path), whole=True)


def test_only_the_first_of_many_archives_are_opened(mill):
    for number in range(3):
        mill.write(f"d/{number}.tar", tar_of(numbered(30)) if number < 2 else b"damaged")
    draft = draft_spec(str(mill.folder / "d"))
    assert to_dict(draft.source)["path"].endswith("d/*.tar")
    assert [warning.split(",")[1] for warning in draft.warnings] == [" up to some of 0.tar"]


def test_a_head_that_shows_one_class_keeps_the_label(mill):
    np.save(array := io.BytesIO(), np.arange(3))
    files = {f"{label}/{n}.npy": array.getvalue() for label in ("cat", "dog") for n in range(25)}
    draft = draft_spec(str(mill.write("a.tar", tar_of(files))))
    assert len(set(convert(mill, draft.text()).values("label"))) == 2


@pytest.mark.parametrize("target", ["d", "d/*/*.csv"])
@pytest.mark.parametrize("each", [10, 30])
def test_a_draft_from_some_files_builds_them_all(mill, target, each):
    for number in range(3 * each):
        mill.write(f"d/k={number // each}/{number:03}.csv", f"n\n{number}\n")
    draft = draft_spec(f"{mill.folder}/{target}")
    assert "from all over the listing" in draft.text()
    assert "needs mending" not in draft.text()
    made = convert(mill, draft.text())
    assert (made.values("n"), made.values("k")) == (list(range(3 * each)), [n // each for n in range(3 * each)])


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("dumps", [1, 50])
def test_a_large_pickle_is_drafted_from_its_first_rows(mill, protocol, dumps):
    rows = [{"n": n, "t": f"text {n}" * 20} for n in range(5000)]
    size = len(rows) // dumps
    content = b"".join(pickle.dumps(rows[at : at + size], protocol) for at in range(0, len(rows), size))
    draft = draft_spec(str(mill.write("a.pkl.gz", gzip.compress(content))))
    assert "from the first" in draft.notes[0]
    assert [warning[:14] for warning in draft.warnings] == ["Only the start"]
    assert convert(mill, draft.text()).values("n") == list(range(5000))


def test_a_pickles_head_is_a_prefix_of_its_list():
    chance = random.Random(0)
    items = [[chance.random(), (n, {"a": [b"x" * chance.randrange(99)]}), {n}][n % 3] for n in range(2500)]
    for protocol in range(6):
        content = pickle.dumps(items, protocol)
        for end in chance.sample(range(len(content) // 2, len(content)), 3):
            loaded = pickle.loads(pickle_heads._truncate(content[:end])[0])
            assert loaded and loaded == items[: len(loaded)]


@pytest.mark.parametrize("as_tuple", [True, False])
def test_columns_beyond_a_pickles_head_stop_the_build(mill, as_tuple):
    columns = list(range(20_000)), list(range(20_000))
    content = pickle.dumps(columns) if as_tuple else b"".join(map(pickle.dumps, columns))
    path = str(mill.write("a.pkl", content))
    with pytest.raises(CheckError if as_tuple else InputError, match="rejected" if as_tuple else "`columns` names 1"):
        mill.build(draft_spec(path).text())
    assert len(convert(mill, draft_spec(path, whole=True).text()).records[0]) == 2


def test_a_large_pickle_of_arrays_is_loaded_but_no_file_after_it(mill):
    mill.write("d/0.pkl", pickle.dumps({"x": np.arange(9000)}))
    mill.write("d/1.pkl", b"never opened")
    draft = draft_spec(str(mill.folder / "d"))
    assert ("from the first 9,000 rows" in draft.notes[0], draft.warnings) == (True, [])


def late_rows(mill, kind):
    """Write rows of which only the last has the column `late`, and return their path and their number."""
    rows = [{"n": n} for n in range(20_000 if kind in ("jsonl", "pkl") else 9)] + [{"n": -1, "late": 5}]
    if kind == "pkl":
        return mill.write("a.pkl", pickle.dumps(rows)), len(rows)
    if kind == "jsonl":
        return mill.write("a.jsonl", "\n".join(map(json.dumps, rows))), len(rows)
    for number, row in enumerate(rows):
        mill.write(f"d/{number}", pickle.dumps([row]) if kind == "pickles" else parquet_of(pd.DataFrame([row])))
    return mill.folder / "d", len(rows)


@pytest.mark.parametrize("kind", ["jsonl", "pkl", "pickles", "parquets"])
def test_a_column_beyond_the_sample_is_noted_and_whole_finds_it(mill, kind, monkeypatch, tiny_pieces):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1000 if kind == "jsonl" else 1 << 30)
    monkeypatch.setattr(sample, "MAX_LOCAL_FILES", 3)
    monkeypatch.setattr(pickle_heads, "MAX_LOCAL_FILES", 3)
    path, count = late_rows(mill, kind)
    draft = draft_spec(str(path))
    assert list(to_dict(draft.features)) == ["n"]
    assert "first appear further on are left out" in draft.notes[1]
    whole = draft_spec(str(path), whole=True)
    assert (list(to_dict(whole.features)), "further on" in whole.text()) == (["n", "late"], False)
    assert f"from all {count:,} rows" in whole.notes[0]


def test_whole_keeps_a_late_leading_zero(mill, monkeypatch, tiny_pieces):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1000)
    path = str(mill.write("a.csv", "zip,n\n" + "12345,1\n" * 20_000 + "00501,1\n"))
    assert "may lose leading zeros" in draft_spec(path).text()
    assert convert(mill, draft_spec(path, whole=True).text()).values("zip")[-1] == "00501"


@pytest.mark.parametrize("values", [1, 100])
def test_values_that_take_few_bytes_still_end_the_sample(mill, values, monkeypatch, tiny_pieces):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 2 << 20)
    column = pa.array(np.ones(2_000_000, bool))
    column = column if values == 1 else pa.FixedSizeListArray.from_arrays(column, values)
    pq.write_table(pa.table({"flag": column}), mill.folder / "a.parquet", row_group_size=len(column) // 4)
    read = re.search(r"from the first ([\d,]+) rows", draft_spec(str(mill.folder / "a.parquet")).notes[0])
    assert int(read[1].replace(",", "")) <= len(column) // 4


def test_a_pickles_narrow_rows_are_read_without_an_array_of_their_sizes(mill, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1)
    rows = 5_000_000
    path = str(mill.write("a.pkl", pickle.dumps({"x": np.ones(rows, np.uint8)})))
    source = draft_spec(path).source
    files = list_files(sample.source_spec(source).source, str(mill.folder))
    tracemalloc.start()
    try:
        sample.read_sample(source, files)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * rows


def parquet_of(frame):
    frame.to_parquet(content := io.BytesIO(), compression=None)
    return content.getvalue()


def npz_of(**arrays):
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


NOISE = pd.DataFrame({"x": np.random.default_rng(0).random(300_000)})
WITHOUT_A_HEAD = {
    "a.pkl": lambda: pickle.dumps({"x": list(range(20_000))}),
    "a.parquet.gz": lambda: gzip.compress(parquet_of(NOISE), 1),
    "a.zip": lambda: zip_of({"a.parquet": parquet_of(NOISE)}),
    "a.tar.gz": lambda: gzip.compress(tar_of({"a.parquet": parquet_of(NOISE)}), 1),
    "a.npz": lambda: npz_of(x=np.zeros((4, 100_000)).T),
    "a.csv.gz": lambda: gzip.compress(b"a,b\n" + b"\n" * 3_000_000 + b"1,2\n"),
}


@pytest.mark.parametrize("name", WITHOUT_A_HEAD)
def test_input_that_cannot_be_sampled_needs_whole(mill, name, monkeypatch):
    monkeypatch.setattr(read_budget, "BUDGET_BYTES", 2 << 20)
    path = str(mill.write(name, WITHOUT_A_HEAD[name]()))
    with pytest.raises(InputError, match=r"cannot be drafted in seconds: .*Add --whole"):
        draft_spec(path)
    assert read_budget.current() is None
    assert "from all" in draft_spec(path, whole=True).notes[0]


def test_the_command_takes_whole(mill):
    mill.write("a.csv", "n\n1\n")
    assert "n: int64" in mill.run("init", "a.csv", "--whole").stdout


FRAME = pd.DataFrame({"x": [1, 2, 3]})


@pytest.mark.parametrize("write", [pickle.dumps, parquet_of])
@pytest.mark.parametrize(
    ("index", "is_lost"),
    [
        (pd.RangeIndex(3), False),
        (pd.Index(["a", "b", "c"], name="key"), False),
        (pd.Index(["a", "b", "c"]), True),
        (pd.RangeIndex(5, 8), True),
        (pd.date_range("2024-01-01", periods=3), True),
        (pd.Index([7, 9, 8], name="x"), True),
        (pd.MultiIndex.from_arrays([[1, 1, 2], ["a", "b", "a"]], names=["key", None]), True),
    ],
)
def test_an_index_that_is_left_out_is_noted(mill, write, index, is_lost):
    draft = draft_spec(str(mill.write("data", write(FRAME.set_axis(index)))))
    assert (pandas_index.NOTE in draft.notes) == is_lost


def test_the_index_of_a_series_within_a_pickle_is_noted(mill):
    counts = pd.Series([3, 4], pd.Index(["a", "b"], name="word"))
    assert pandas_index.NOTE in draft_spec(str(mill.write("a.pkl", pickle.dumps({"counts": counts})))).notes
