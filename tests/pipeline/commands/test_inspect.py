"""`head`, `stats` and `files`."""

import gzip
import json
import random
import re

import pytest
from typer.testing import CliRunner

from recordmill.pipeline.cli import app
from recordmill.schemas.errors import InputError, RecordmillError, SpecError
from support.builds import Mill, parse_record, raw_records

HOSTILE = "[red]x[/red] \x1b]0;t\x07 \x9b \u2028 字"
SPEC = {
    "source": {"format": "jsonl", "path": "a.jsonl"},
    "vocabularies": {"words": {"tokenizer": "whitespace", "stable": False}},
    "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words", "max_length": 2}}],
    "features": {
        "n": "int64",
        "x": {"type": "float32", "optional": True, "finite": False},
        "text": "string",
        "blob": {"type": "bytes", "from": "part"},
        "grid": {"raw": "int16", "shape": [-1, 2]},
    },
    "feature_lists": {"ids": "int64"},
    "splits": {"column": "part", "names": ["train", "validation", "empty"]},
    "checks": {"min_records": 0, "max_shrink": 1},
    "output": {"compression": "gzip", "shards": 2},
}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "20"}).stdout


def json_lines(*arguments):
    return [json.loads(line, parse_constant=pytest.fail) for line in run(*arguments, "--json").splitlines()]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """An old version with many rows, and the current one."""
    mill = Mill(tmp_path_factory.mktemp("inspect"))
    many = [{"n": n, "x": 1, "text": "old", "grid": [], "part": "train"} for n in range(20_000)]
    few = [
        {"n": 2**62 + 1, "x": float("nan"), "text": "b a a", "grid": [1, 2, 3, -4], "part": "train"},
        {"n": 2, "text": HOSTILE, "grid": [], "part": "train"},
        {"n": 3, "x": 0.5, "text": "a " + "long" * 2000, "grid": [], "part": "validation"},
    ]
    built = []
    for rows in (many, few):
        mill.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        built.append(mill.build(SPEC, "data"))
    return built


def test_head_as_json_prints_whole_values_in_their_shapes(versions):
    built = versions[1]
    records = json_lines("head", built.dataset)
    ids = [built.tokens("words").index(token) for token in "ba"]
    blob = {"base64": "dHJhaW4="}
    assert records[0] == {
        "n": 2**62 + 1,
        "x": "nan",
        "text": "b a a",
        "blob": blob,
        "grid": [[1, 2], [3, -4]],
        "ids": ids,
    }
    assert [(record["x"], record["text"]) for record in records[1:]] == [(None, HOSTILE), (0.5, "a " + "long" * 2000)]
    assert [record["n"] for record in json_lines("head", built.dataset, "--split", "validation")] == [3]
    assert [r["n"] for r in json_lines("head", built.dataset, "-n", 2, "--version", versions[0].folder.name)] == [0, 1]


def test_head_shows_tokens_and_keeps_data_as_text(versions):
    shown = run("head", versions[1].dataset)
    assert re.search(r"ids +\[\d+:b \d+:a\]", shown)
    assert '"[red]x[/red] \\u001b]0;t\\u0007 \\x9b' in shown
    assert "long" * 400 in shown and "(8,002 characters)" in shown


@pytest.mark.parametrize("name", ["plain", "named.gz", "unnamed"])
def test_head_reads_what_tensorflow_wrote(tmp_path, name):
    from tensorflow.core.example.example_pb2 import SequenceExample
    from tensorflow.python.lib.io.tf_record import TFRecordWriter

    draw, path, expected = random.Random(0), tmp_path / name, []
    makers = {
        "int64_list": lambda: draw.randrange(-(2**63), 2**63),
        "float_list": lambda: draw.randrange(-999, 999) / 8,
        "bytes_list": lambda: draw.choice([b"", "é".encode(), b"\xff"]),
    }

    def fill(feature):
        kind = draw.choice(list(makers))
        values = [makers[kind]() for _ in range(draw.randrange(3))]
        getattr(feature, kind).value.extend(values)
        return [{"base64": "/w=="} if v == b"\xff" else v.decode() if isinstance(v, bytes) else v for v in values]

    with TFRecordWriter(str(path), "" if name == "plain" else "GZIP") as writer:
        for _ in range(50):
            record = SequenceExample()
            values = {key: fill(record.context.feature[key]) for key in draw.sample("abc", draw.randrange(3))}
            for key in draw.sample("xy", draw.randrange(3)):
                values[key] = [fill(record.feature_lists.feature_list[key].feature.add()) for _ in range(2)]
            writer.write(record.SerializeToString())
            expected.append(values)
    assert json_lines("head", path, "-n", 99) == expected


def test_head_reads_real_files(data):
    path = data / "tfrecord" / "torchdata_sequence_example.tfrecord"
    expected = [parse_record(payload)["x_float_seq"] for payload in raw_records([path])]
    assert [record["x_float_seq"] for record in json_lines("head", path)] == expected


def test_head_names_damage(versions, tmp_path):
    (path := tmp_path / "cut").write_bytes(gzip.decompress(versions[1].shards()[0].read_bytes())[:-1])
    with pytest.raises(InputError, match=r"record \d, byte offset \d+: the file is truncated"):
        run("head", path)
    with pytest.raises(SpecError, match="is a file"):
        run("head", path, "--split", "train")


def test_stats_prints_whole_tables(versions):
    shown = run("stats", versions[1].dataset)
    assert re.search(r"\n  train +2 +66.7% +2 +2 ", shown)
    assert re.search(r"\n  n +int64 +2 +0 +2 +2 +4,611,686,018,427,387,905 ", shown)
    assert re.search(r"Tokens of train\n.*truncated\n  ids +words .* 100%\n", shown)
    assert "~" not in shown and "\x1b" not in shown
    assert "train" not in run("stats", versions[1].dataset, "--split", "validation").replace("also in train", "")


def test_stats_marks_estimates(versions):
    shown = run("stats", versions[0].folder)
    assert re.search(r"\n  n +int64 +20,000 +0 +0 +~[\d,]+ +19,999 +9,999.5 +[\d,.]+ +~[\d,]+\n", shown)
    assert shown.endswith("~ marks an approximate figure.\n")


def test_stats_as_json_is_the_stored_file(versions):
    assert json_lines("stats", versions[1].dataset) == [versions[1].statistics]


def test_files_lists_full_paths(versions, monkeypatch):
    old, new = versions
    monkeypatch.chdir(new.dataset)
    assert run("files", ".").splitlines() == [str(p) for split in SPEC["splits"]["names"] for p in new.shards(split)]
    assert run("files", ".", "--split", "train", "--version", old.folder.name).split() == list(map(str, old.shards()))


@pytest.mark.parametrize("command", ["head", "stats", "files"])
def test_a_misspelled_name_gets_a_suggestion(versions, command):
    dataset, version = versions[1].dataset, versions[0].folder.name
    with pytest.raises(SpecError, match="did you mean 'validation'"):
        run(command, dataset, "--split", "valdation")
    with pytest.raises(SpecError, match=f"did you mean '{version}'"):
        run(command, dataset, "--version", version[:-1])
    for folder in (dataset.parent, dataset.with_name("dta")):
        with pytest.raises(RecordmillError, match=f"no dataset at .*did you mean {re.escape(str(dataset))}"):
            run(command, folder)
