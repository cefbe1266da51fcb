"""`verify`, `export`, `encode`, `decode` and `parser`."""

import gzip
import io
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline.id_lines import decode_lines
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.text.vocabulary import Vocabulary
from support import commands
from support.builds import Mill
from support.corpora import dropped_of, texts_source
from support.loader_data import ROWS, build_everything, expected_batches, expected_rows, plain

TEXTS = ["The cat sat", "the \x1b[31m hat", "", "a cat"]
LEAK = "one two three four five six seven eight"
run = commands.run


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return build_everything(tmp_path_factory.mktemp("everything"), sequence=True, compression="gzip")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("texts"))
    mill.write(
        "a.tsv", "text\tfile\ttags\n" + "".join(f"{text}\tno {len(text) % 2}\tB|I\n" for text in TEXTS) + "bad\n"
    )
    mill.write("b.tsv", "text\tfile\ttags\nhat\tno 0\t\n")
    ids = {"type": "int64", "shape": [-1]}
    spec = {
        "source": {"format": "tsv", "path": {"train": "a.tsv", "test": "b.tsv"}, "lists": {"tags": "|"}},
        "vocabularies": {"w": {"tokenizer": "whitespace", "lowercase": True}, "l": {}, "t": {}},
        "steps": [
            {"tokenize": {"from": "text", "to": "ids", "vocabulary": "w", "end": True}},
            {"lookup": {"from": "file", "to": "file", "vocabulary": "l"}},
            {"lookup": {"from": "tags", "to": "tags", "vocabulary": "t"}},
        ],
        "features": {"ids": ids, "file": "int64", "tags": ids},
        "output": {"index": True},
        "checks": {"max_rejected": 1},
    }
    return mill.build(spec)


def flip(at):
    return lambda content: content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_verify_passes_intact_datasets(run, texts, everything):
    assert run("verify", texts.dataset) == (0, f"{texts.folder} is intact: 5 records in 2 shards\n", "")
    assert run("verify", Path(everything.path).parent, "--version", everything.version)[0] == 0
    assert run("verify", texts.dataset, "--version", "nope")[0] == 2


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*-train.*", flip(20), "record 1, byte offset 0: the record is damaged"),
        ("*-train.*", lambda content: content[:-1], "the file is truncated"),
        ("*-train.*", lambda content: content * 2, "found 8 records, but the manifest counts 4"),
        ("*-train.*", None, "No such file"),
        ("index/*train*", flip(0), "the offsets are not those"),
        ("vocabularies/w.txt", lambda content: content + b"extra\n", "but the manifest counts"),
        ("vocabularies/w.parquet", lambda content: content[:-9], "are damaged"),
        ("rejected/*", lambda _: b"", "found 0 rows, but the manifest counts 1"),
        ("statistics.json", lambda content: content[:9], "missing or damaged"),
        ("manifest.json", lambda content: content.replace(b'"records": 4', b'"records": 9', 1), "its shards have 4"),
    ],
)
def test_verify_names_the_damage(run, texts, tmp_path, pattern, change, message):
    [path] = shutil.copytree(texts.folder, tmp_path / "copy").glob(pattern)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    status, out, err = run("verify", tmp_path / "copy")
    assert (status, out) == (1, "")
    assert message in err
    assert "has 1 damaged file" in err


def test_verify_checks_each_whole_file_and_goes_on_after_damage(run, everything, tmp_path):
    first, _, last = map(Path, open_dataset(shutil.copytree(everything.path, tmp_path / "copy")).files())
    first.write_bytes(first.read_bytes()[:-5])
    last.write_bytes(gzip.compress(gzip.decompress(last.read_bytes())))
    status, _, err = run("verify", tmp_path / "copy")
    cut, repacked, _ = err.splitlines()
    assert status == 1
    assert f"{first}: at or after record" in cut
    assert f"{last}: the file has" in repacked


@pytest.mark.parametrize("incremental", [False, True])
def test_verify_counts_the_dropped_rows(mill, run, incremental):
    steps = [{"filter": "id > 0"}, {"decontaminate": {"from": "text", "source": texts_source(mill, "t.jsonl", [LEAK])}}]
    spec = {"source": texts_source(mill, "a.jsonl", ["x", LEAK, "y", "Y", LEAK]), "features": {"id": "int64"}}
    if incremental:
        built, count = mill.build(spec | {"steps": steps, "output": {"incremental": "file"}}), 2
    else:
        built, count = mill.build(spec | {"steps": [*steps, {"near_dedupe": {"from": "text"}}]}), 3
    assert (len(dropped_of(built)), run("verify", built.dataset)[0]) == (count, 0)

    [path] = built.folder.glob("dropped/*")
    path.write_bytes(path.read_bytes()[:-5])
    status, _, messages = run("verify", built.dataset)
    assert (status, f"dropped: found {count - 1} rows, but the manifest counts {count}" in messages) == (1, True)
    path.unlink()
    status, _, messages = run("verify", built.dataset)
    assert (status, str(path) in messages) == (1, True)


def test_export_to_parquet(run, everything, tmp_path):
    assert run("export", everything.path, "--output", tmp_path / "all.parquet")[0] == 0
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == expected_rows(everything)


def test_export_to_npz(run, everything, tmp_path):
    assert run("export", everything.path, "--output", tmp_path / "all.npz")[0] == 0
    arrays, rows = np.load(tmp_path / "all.npz", allow_pickle=False), expected_rows(everything)
    [expected] = expected_batches(everything, ROWS, pad=True)
    assert [
        row[:size].tobytes() for row, size in zip(arrays["blob"], arrays["blob.sizes"], strict=True)
    ] == expected.pop("blob")
    assert {name: plain(arrays[name]) for name in expected} == expected
    assert arrays["tokens.lengths"].tolist() == [len(row["tokens"]) for row in rows]
    assert arrays["rows.step_lengths"][1].tolist() == [*map(len, rows[1]["rows"]), 0]
    assert arrays["big.present"].tolist() == [row["big"] is not None for row in rows]


def test_export_writes_a_file_per_split(run, texts, tmp_path):
    assert run("export", texts.dataset, "--output", tmp_path, "--format", "npz", "--feature", "file")[0] == 0
    found = {path.name: plain(dict(np.load(path))) for path in tmp_path.iterdir()}
    assert found == {"train.npz": {"file": [1, 1, 0, 1]}, "test.npz": {"file": [0]}}
    status, _, err = run("export", texts.dataset, "--output", tmp_path / "one.parquet")
    assert (status, "choose from train, test with --split" in err) == (2, True)
    assert run("export", texts.dataset, "--output", tmp_path / "one.parquet", "--split", "test")[0] == 0


@pytest.mark.parametrize("block", [3, 1 << 20])
def test_encode_prints_the_stored_ids_and_decode_the_text(run, texts, monkeypatch, block):
    monkeypatch.setattr("recordmill.pipeline.id_lines._BLOCK_BYTES", block)
    status, out, err = run("encode", texts.dataset, "--feature", "ids", stdin="\r\n".join(TEXTS).encode("utf-8-sig"))
    assert (status, err) == (0, "")
    assert [list(map(int, line.split())) for line in out.splitlines()] == texts.column("ids")
    decoded = run("decode", texts.dataset, "--feature", "ids", stdin=out.encode())
    assert decoded == (0, "the cat sat\nthe \\x1b[31m hat\n\na cat\n", "")


def test_labels_are_whole_lines_and_tags_are_words(run, texts):
    assert run("encode", texts.dataset, "--feature", "file", stdin=b"no 1\r\nno 0")[1] == "1\n0\n"
    assert run("encode", texts.dataset, "--feature", "tags", stdin=b"I B I\n\n")[1] == "1 0 1\n\n"
    assert run("decode", texts.dataset, "--feature", "tags", stdin=b"[1, 0, -1]\n")[1] == "I B\n"


@pytest.mark.parametrize(
    ("command", "lines", "message"),
    [
        ("encode", b"B\nX\nB\n", "'X' is not in the vocabulary"),
        ("encode", b"B\n\xff\nB\n", "is not UTF-8"),
        ("decode", b"0\n1 2\n0\n", "2 is not an id of the vocabulary"),
        ("decode", b"0\ncat\n0\n", "'cat' is not a number"),
        ("decode", b"0\nNA\n0\n", "NA is not an id"),
    ],
)
def test_a_bad_line_stops_after_those_before_it(run, texts, command, lines, message):
    status, out, err = run(command, texts.dataset, "--feature", "tags", stdin=lines)
    assert (status, out.count("\n")) == (1, 1)
    assert err.startswith("error: stdin, line 2: ")
    assert message in err


@pytest.mark.parametrize("special", [{"pad": 0, "start": 1, "end": 2}, {"pad": 2, "start": 2, "end": 2}, {}])
def test_decoding_lines_agrees_with_the_tokenizer(special):
    vocabulary, rng = (
        Vocabulary(VocabularyOptions(), pa.array(list("abcdef"), pa.large_string()), special),
        random.Random(0),
    )
    rows = [rng.choices(range(-1, 6), k=rng.randrange(7)) for _ in range(500)]
    decode_lines(vocabulary, io.BytesIO("".join(f"{row}\n" for row in rows).encode()), out := io.BytesIO())
    assert out.getvalue().decode().split("\n")[:-1] == [vocabulary.decode(row) for row in rows]


def test_encode_answers_each_line_as_it_comes(texts):
    command = [sys.executable, "-m", "recordmill.pipeline", "encode", texts.dataset, "--feature", "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for label in (b"1\n", b"0\n"):
            process.stdin.write(b"no " + label)
            assert process.stdout.readline() == label
    assert process.returncode == 0


def test_parser_prints_python(run, texts):
    status, out, _ = run("parser", texts.dataset)
    assert status == 0
    assert "'file': tf.io.FixedLenFeature([], tf.int64)," in out
    assert "parse" in compile(out, "parser.py", "exec").co_names
