"""Rows in memory as a source: `WriteDataset` in a user's pipeline, and frames given to `build`."""

import dataclasses
import datetime
import random
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.utils.timestamp import MAX_TIMESTAMP, Timestamp

from recordmill.pipeline import build
from recordmill.pipeline.frames import frame_as_source
from recordmill.schemas.errors import CheckError, InputError, SpecError
from recordmill.transforms import WriteDataset
from recordmill.transforms.beam.numbering import _content_order
from recordmill.transforms.beam.variants import from_values
from recordmill.transforms.dataset.history import roll_back
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.sources.dataframes import table_of_frame
from support.builds import Built

ROWS = [{"n": n % 150, "text": f"w{n % 3} common"} for n in range(200)] + [{"n": 0, "text": "w0 common"}] * 100
SPEC = {
    "name": "rows",
    "vocabularies": {"words": {"tokenizer": "whitespace"}},
    "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
    "features": {"n": "int64", "ids": {"type": "int64", "shape": [-1]}},
}
NUMBERS = {"name": "numbers", "features": {"n": "int64"}}


def write(elements, spec, output, workers=1, force=False, runner=FnApiRunner):
    options = PipelineOptions([], direct_running_mode="in_memory", direct_num_workers=workers)
    with beam.Pipeline(runner(), options) as pipeline:
        folder = pipeline | beam.Create(elements) | WriteDataset(spec, output, force=force)
        folder | beam.Map(lambda path: Path(f"{output}.txt").write_text(path))
    built = Built(output)
    assert Path(f"{output}.txt").read_text() == str(built.folder)
    return built


def test_the_bytes_follow_from_the_rows_alone(tmp_path, request):
    spec = {**SPEC, "splits": {"fractions": {"train": 0.7, "test": 0.3}}, "output": {"shuffle": True, "shards": 2}}
    built = write(ROWS, spec, tmp_path / "dicts")
    words, records = built.tokens("words"), built.records() + built.records("test")
    assert Counter((*r["n"], " ".join(words[i] for i in r["ids"])) for r in records) == Counter(
        (row["n"], row["text"]) for row in ROWS
    )
    assert built.statistics["splits"]["test"]["features"]["n"]["count"] == len(built.records("test")) > 0
    assert not (built.folder / "_work").exists()

    request.getfixturevalue("tiny_pieces")
    rows = random.Random(0).sample(ROWS, len(ROWS))
    narrow = pa.schema([("text", pa.dictionary(pa.int32(), pa.string())), ("n", pa.int16())])
    mixed = [
        pa.RecordBatch.from_pylist(rows[:1]),
        pa.Table.from_pylist(rows[1:150], narrow),
        pa.Table.from_pylist([], narrow),
        pd.DataFrame(rows[150:200]),
        *(beam.Row(**row) for row in rows[200:220]),
        *rows[220:],
    ]
    assert write(mixed, spec, tmp_path / "mixed", workers=2).content() == built.content()


def test_the_bundle_based_direct_runner_writes_the_same_dataset(tmp_path):
    steps = [{"dedupe": "n"}, {"scale": {"from": "n", "to": "x", "how": "range"}}, *SPEC["steps"]]
    spec = SPEC | {"steps": steps, "features": SPEC["features"] | {"x": "float32"}}
    spec |= {"splits": {"fractions": {"train": 0.7, "test": 0.3}, "key": "n"}, "output": {"shuffle": True, "shards": 2}}
    expected, found = (
        write(ROWS, spec, tmp_path / runner.__name__, runner=runner)
        for runner in (FnApiRunner, BundleBasedDirectRunner)
    )
    assert (found.content(), found.statistics) == (expected.content(), expected.statistics)


def test_a_spec_file_with_a_join_a_group_and_rejects(mill, monkeypatch):
    # As on a remote runner, where blocks travel through the shuffle itself.
    monkeypatch.setattr("recordmill.transforms.beam.write_dataset.FnApiRunner", type(None))
    mill.write("names.csv", "user,name\na,Ash\nb,Birch\n")
    spec = {
        "source": {"types": {"time": "int64"}, "lists": {"tags": "|"}},
        "steps": [
            {"explode": "tags"},
            {"group": {"by": "user", "order_by": "time"}},
            {"join": {"source": {"format": "csv", "path": "names.csv"}, "key": "user"}},
        ],
        "features": {"name": "string", "tags": {"type": "string", "shape": [-1]}},
        "checks": {"max_rejected": 1},
    }
    rows = [("a", "10", "z"), ("a", "9", "x|y"), ("b", "1", "w"), ("b", "soon", "v")]
    rows = [dict(zip(("user", "time", "tags"), row, strict=True)) for row in rows]
    built = write(rows, mill.spec(spec), mill.folder / "out")
    assert sorted((*r["name"], r["tags"]) for r in built.records()) == [
        (b"Ash", [b"x", b"y", b"z"]),
        (b"Birch", [b"w"]),
    ]
    assert [(r["file"], r["reason"], r["row"]) for r in built.rejects] == [("PCollection", "bad_number", rows[3])]


def test_rows_may_lack_keys_and_hold_numpy_arrays(tmp_path, tiny_pieces):
    rows = [{"n": np.int64(n), "grid": np.full((2, 2), n, np.float32)} for n in range(60)] + [{"n": 0.5, "rare": "x"}]
    features = {"n": "float32", "grid": {"type": "float32", "shape": [2, 2], "optional": True}}
    spec = {"name": "rows", "features": features | {"rare": {"type": "string", "optional": True}}}
    records = sorted(write(rows, spec, tmp_path / "out").records(), key=lambda record: record["n"])
    assert records.pop(1) == {"n": [0.5], "rare": [b"x"]}
    assert records == [{"n": [n], "grid": [n] * 4} for n in range(60)]


@pytest.mark.parametrize(
    ("elements", "kind", "message"),
    [
        ([{"m": 1}], SpecError, r"features\.n: unknown column 'n'"),
        ([], CheckError, "the input has no rows"),
        ([{"n": "x"}], CheckError, "PCollection, line 1: n: 'x'"),
        ([1], InputError, "takes rows, such as dicts, or Arrow batches, not int"),
        ([{"n": 1}, {"n": "x"}], CheckError, "n: 'x'"),
    ],
)
def test_nothing_is_published_after_an_error(tmp_path, elements, kind, message):
    with pytest.raises(kind, match=message):
        write(elements, NUMBERS, tmp_path / "out")
    assert not (tmp_path / "out" / "CURRENT").exists()


class Point(NamedTuple):
    x: int
    note: object = None


@dataclasses.dataclass
class Visit:
    at: object
    home: object
    stops: list


def write_in_order(elements, spec, output):
    """Write the elements as one bundle."""
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Impulse() | beam.FlatMap(lambda _: elements) | WriteDataset(spec, output)
    return Built(output)


def test_beams_times_and_every_kind_of_nested_row(tmp_path):
    rows = [
        beam.Row(at=Timestamp(1700000000), home=beam.Row(x=1, note="a"), stops=[beam.Row(x=5), Point(6)]),
        Visit(datetime.datetime(1970, 1, 2), Point(2, 3.5), [{"x": 7, "note": [1, "b"]}]),
        [{"at": Timestamp(1.5), "home": {"x": 3}, "stops": (), "end": MAX_TIMESTAMP, "client": object()}],
    ]
    spec = {
        "name": "visits",
        "steps": [{"derive": {"x": "home.x", "xs": "[stop.x FOR stop IN stops]", "ms": 'epoch_ms("at")'}}],
        "features": {"x": "int64", "ms": "int64", "xs": {"type": "int64", "shape": [-1]}},
    }
    records = write_in_order(rows, spec, tmp_path / "out").records()
    assert sorted((*r["x"], *r["ms"], r["xs"]) for r in records) == [
        (1, 1700000000000, [5, 6]),
        (2, 86400000, [7]),
        (3, 1500, []),
    ]


def test_bad_values_are_rejected_alike_in_any_batches(tmp_path):
    junk = ["a", 3, None, [1, "x"], {"k": 1}, {2: 3}, 2**70, b"\xff", True, {1, 2}, 0.5, np.eye(2)]
    good = [{"n": n, "r": {"a": n, "b": junk[n % 12]}, "junk": junk[n % 11]} for n in range(40)]
    good += [{"n": "40", "r": {"a": 40.0}}, {"n": 41.0, "r": {"a": "NA"}}, {"n": 42, "r": float("nan")}]
    bad = [{"n": "seven"}, {"n": [1]}, {"n": 2**70}, {"n": 50, "r": {"a": "x"}}, {"n": 51, "r": 5}, {"n": 0.5}]
    spec = {
        "name": "mixed",
        "source": {"missing": ["NA"]},
        "steps": [{"derive": {"a": "coalesce(r.a, -1)"}}],
        "features": {"n": "int64", "a": "float32"},
        "checks": {"max_rejected": 6},
    }
    built = write_in_order(good + bad, spec, tmp_path / "first")
    assert sorted((*r["n"], *r["a"]) for r in built.records()) == [(n, n if n < 41 else -1) for n in range(43)]
    assert {str(r["row"]["n"]): r["reason"] for r in built.rejects} == {
        "seven": "bad_number",
        "0.5": "bad_number",
        **dict.fromkeys(["[1]", str(2**70), "50", "51"], "wrong_type"),
    }
    assert "r: a: expected numbers, found 'x'" in [r["message"] for r in built.rejects]
    shuffled = random.Random(0).sample(good + bad, len(good + bad))
    for name, elements in {"shuffled": shuffled, "frames": [*bad, *good[20:], pd.DataFrame(good[:20])]}.items():
        again = write_in_order(elements, spec, tmp_path / name)
        assert (again.records(), again.rejects) == (built.records(), built.rejects)


def test_long_ids_outvote_a_nan_and_a_fraction_and_text_keeps_its_zeros(tmp_path):
    ids = [2**60 + 1, 2**60 + 3]
    rows = [
        {"id": number, "code": code} for number, code in zip([*ids, float("nan"), 0.5], ["007", 8, 9, 1], strict=True)
    ]
    features = {"n": "int64", "code": "string", "number": {"type": "int64", "from": "code"}}
    steps = [{"derive": {"n": "coalesce(id, -1)"}}]
    spec = {"name": "ids", "steps": steps, "features": features, "checks": {"max_rejected": 1}}
    built = write_in_order(rows, spec, tmp_path / "out")
    found = sorted((*r["n"], *r["code"], *r["number"]) for r in built.records())
    assert found == [(-1, b"9", 9), (ids[0], b"007", 7), (ids[1], b"8", 8)]
    assert [reject["row"]["id"] for reject in built.rejects] == [0.5]


def test_the_keys_of_unused_dicts_are_not_kept(tmp_path):
    rows = [{"n": n or "x", "user": f"u{n}", "counts": {f"word{n}": 1}} for n in range(50)]
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    spec = NUMBERS | {"checks": {"max_rejected": 1}}
    table = pa.table({"n": [50], "counts": union, "span": [pa.MonthDayNano([1, 2, 3])]})
    built = write_in_order([*rows, table], spec, tmp_path / "out")
    assert sorted(r["n"] for r in built.records()) == [[n] for n in range(1, 51)]
    assert [reject["row"] for reject in built.rejects] == [{"n": "x", "user": "u0"}]


def test_only_a_forced_run_publishes_after_a_rollback(tmp_path):
    for n in (1, 2):
        write([{"n": n}], NUMBERS, tmp_path / "out")
    roll_back(str(tmp_path / "out"))
    with pytest.raises(CheckError, match="force"):
        write([{"n": 3}], NUMBERS, tmp_path / "out")
    assert write([{"n": 3}], NUMBERS, tmp_path / "out", force=True).column("n") == [[3]]


def test_a_wrong_spec_fails_before_the_pipeline_runs(mill):
    spec = mill.spec("name: x\nfeatures: {n: int64}\nsteps:\n  - python: absent.py:f\n")
    with pytest.raises(SpecError, match=r"spec\.yaml, line 4: steps\[0\]\.python: there is no file"):
        WriteDataset(spec, mill.folder / "out")


def test_rows_that_share_a_hash_are_still_ordered_by_content():
    for values in ([3, 1, 2, 1], [1, 1, 3, 2]):
        rows = Batch({"n": from_values(values)}, np.arange(4), np.zeros(4, np.int64))
        assert [values[row] for row in _content_order(rows, np.zeros(4, np.int64))] == [1, 1, 2, 3]


def test_frames_become_tables():
    frame = pd.DataFrame({0: [1.5, None], "grid": [np.eye(2), np.eye(2)]}, index=pd.Index(["a", "b"], name="id"))
    assert table_of_frame(frame).to_pydict() == {"id": ["a", "b"], "0": [1.5, None], "grid": [[[1, 0], [0, 1]]] * 2}
    assert table_of_frame(pd.DataFrame({"n": [1, 2, 3]}).iloc[[2, 0]]).to_pydict() == {"n": [3, 1]}
    with pytest.raises(InputError, match="two columns named 'a'"):
        table_of_frame(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(InputError, match="'a' do not make a column"):
        table_of_frame(pd.DataFrame({"a": [1, "x"]}))


def test_build_takes_a_frame_and_knows_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    frame, output = pd.DataFrame({"n": [3, 1, 2]}), tmp_path / "out"
    assert build({**NUMBERS, "source": frame}, output, workers=1).status == "published"
    assert Built(output).column("n") == [[3], [1], [2]]
    assert build(NUMBERS, output, source=frame.copy(), workers=1).status == "unchanged"
    assert build(NUMBERS, output, source=pa.table({"n": [3, 1, 4]}), workers=1).status == "published"
    assert Built(output).column("n") == [[3], [1], [4]]
    assert list((tmp_path / "temporary").iterdir()) == []


def test_a_frame_replaces_the_files_but_not_the_types_of_a_spec():
    source = {"format": "csv", "path": "absent.csv", "delimiter": ";", "types": {"n": "int64"}}
    table = pa.table({"n": ["1"]})
    with frame_as_source({**NUMBERS, "source": source}, table) as first, frame_as_source(NUMBERS, table) as second:
        assert (first.source.format, first.source.types) == ("parquet", {"n": "int64"})
        assert first.origin.input_folder != second.origin.input_folder
    with pytest.raises(SpecError, match="DataFrame or an Arrow table, not list"), frame_as_source(NUMBERS, [1]):
        pass


def test_the_manuals_code_runs(mill, monkeypatch):
    root = Path(__file__).resolve().parents[3]
    _, frame, pipeline = re.findall(r"```python\n(.*?)```", (root / "docs/python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(mill.folder)
    exec(frame + pipeline, {})
    assert Built("output/ratings").column("ratings") == [[4.0, 3.5], [5.0]]
    assert sorted(Built("output/reviews").column("stars")) == [[2], [5]]
