"""`init`: every draft is run as it is, and its records are compared with the input."""

import gzip
import io
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas.errors import CheckError, InputError, SpecError
from recordmill.schemas.yaml_file import parse_yaml
from support.direct import convert


def drafted(mill, name, content=None, **options):
    """Return the draft's parsed YAML, and the result of running it."""
    path = mill.folder / name if content is None else mill.write(name, content)
    text = draft_spec(str(path), **options).text()
    return parse_yaml(text, "draft")[0], convert(mill, text)


def source_options(spec):
    return {key: value for key, value in spec["source"].items() if key != "path"}


CSV, TSV, TWO = {"format": "csv"}, {"format": "tsv"}, ["column_1", "column_2"]


@pytest.mark.parametrize(
    ("name", "content", "options", "first"),
    [
        ("a.csv", "n,t\n1,x\n2,y\n", CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv", '\ufeffn,t\r\n1,"x, y"\r\n2,y', CSV, {"n": [1], "t": [b"x, y"]}),
        ("a.csv", "n,t\r1,x\r2,y\r", CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv.gz", gzip.compress(b"n,t\n1,x\n", mtime=0), CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv", "name,city\nAnn,Oslo\nBo,Rome\n", CSV, {"name": [b"Ann"], "city": [b"Oslo"]}),
        ("a.csv", "1,x\n2,y\n", {**CSV, "columns": TWO}, {"column_1": [1], "column_2": [b"x"]}),
        ("a.csv", "n;x\n1;1,5\n2;2,25\n", {**CSV, "delimiter": ";", "decimal": ","}, {"n": [1], "x": [1.5]}),
        (
            "a.csv",
            "1,5;2,5\n3,5;4,5\n",
            {**CSV, "delimiter": ";", "columns": TWO, "decimal": ","},
            {"column_1": [1.5], "column_2": [2.5]},
        ),
        ("a.csv", "price\n1,5\n2,25\n3\n", {**CSV, "delimiter": ";", "decimal": ","}, {"price": [1.5]}),
        ("a.csv", 'n,sum\n1,"1,234"\n2,"12,000"\n', CSV, {"n": [1], "sum": [b"1,234"]}),
        ("a.csv", "n\tt\n1\tx, y\n", TSV, {"n": [1], "t": [b"x, y"]}),
        ("a.csv", "Sales report\n\nn,t\n1,x\n2,y\n", {**CSV, "skip_rows": 2}, {"n": [1], "t": [b"x"]}),
        ("a.csv", "Sales,,\n,,\nn,t,u\n1,x,\n2,y,z\n", {**CSV, "skip_rows": 2}, {"n": [1], "t": [b"x"], "u": [b""]}),
        ("a.csv", "sep=;\nn;t\n1;x\n2;y\n", {**CSV, "delimiter": ";", "skip_rows": 1}, {"n": [1], "t": [b"x"]}),
        ("a.csv", "Sales, 2020\nn,t\n1,x\n2,y\n", {**CSV, "skip_rows": 1}, {"n": [1], "t": [b"x"]}),
        ("a.csv", "n,t\n1,x,\n2,y,\n", CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv", "n,t,\n1,x\n2,y\n", CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv", "n,t,\n1,x,\n2,y,\n", CSV, {"n": [1], "t": [b"x"]}),
        ("a.csv", ",n\n0,5\n1,6\n", CSV, {"n": [5]}),
        ("a.csv", "n,n\n1,2\n", {**CSV, "skip_rows": 1, "columns": ["n", "n_2"]}, {"n": [1], "n_2": [2]}),
        (
            "a.tsv",
            "n\tt\nr1\t1\tx\nr2\t2\ty\n",
            {**TSV, "skip_rows": 1, "columns": ["column_1", "n", "t"]},
            {"column_1": [b"r1"], "n": [1], "t": [b"x"]},
        ),
        ("a.csv", "land,2019,2020\nx,5,7\ny,6,9\n", CSV, {"land": [b"x"], "2019": [5], "2020": [7]}),
        ("a.csv", "word\nup\ndown\n", CSV, {"word": [b"up"]}),
        ("a.tsv", 'n\tt\n1\t"Go," he said\n2\t"open\n', TSV, {"n": [1], "t": [b'"Go," he said']}),
        ("a.tsv", 'n\tt\n1\t"a ""b"""\n2\ty\n', {**TSV, "quoted": True}, {"n": [1], "t": [b'a "b"']}),
        ("a.csv", 'n,t\n1,"Go" now\n2,y\n', {**CSV, "quoted": False}, {"n": [1], "t": [b'"Go" now']}),
        (
            "a.dat",
            "1::A, B\n2::C, D\n",
            {**CSV, "delimiter": "::", "quoted": False, "columns": TWO},
            {"column_1": [1], "column_2": [b"A, B"]},
        ),
        ("a.txt", "Well, yes.\nNo, sir.\n", {"format": "lines"}, {"text": [b"Well, yes."]}),
        ("a.txt", '{"n": 1}\n{"n": 2}\n', {"format": "jsonl"}, {"n": [1]}),
        ("a.json", '{"n": 1}\n{"n": 2}\n', {"format": "jsonl"}, {"n": [1]}),
        ("a.jsonl", '[{"n": 1},\n{"n": 2}]', {"format": "json"}, {"n": [1]}),
        ("a.json", '{\n"a": [{"m": 1}],\n"b": [{"n": 1}, {"n": 2}]}', {"format": "json", "at": "b"}, {"n": [1]}),
        (
            "a.txt",
            "I O\nam O\n\nBo B\nis O\n",
            {"format": "conll", "columns": ["token", "tag"]},
            {"token": [b"I", b"am"], "tag": [b"O", b"O"]},
        ),
        ("a", ">p one\nMK\nV\n", {"format": "fasta"}, {"id": [b"p"], "description": [b"one"], "sequence": [b"MKV"]}),
    ],
)
def test_format_and_dialect_of_text_files(mill, name, content, options, first):
    spec, outcome = drafted(mill, name, content)
    assert source_options(spec) == options
    assert outcome.records[0] == first
    assert not outcome.rejects


@pytest.mark.parametrize(
    ("cells", "feature"),
    [
        ("1 -2 0", "int64"),
        ("1 2.5", "float32"),
        ("1.0 2.0", "float32"),
        ("1 NA", {"type": "int64", "optional": True}),
        ("0.5 null", {"type": "float32", "optional": True}),
        ("1 nan -inf", {"type": "float32", "finite": False}),
        ("0.5 nan", {"type": "float32", "optional": True}),
        ("39.1 1.234567 0.10000000149011612", "float32"),
        ("47.60620951 0.5", {"raw": "float64"}),
        ("1.000000000000000056e-01 0.5", "float32"),
        ("0.12345678901234567891 0.5", "string"),
        ("10 007", "string"),
        ("1 x NA", "string"),
        ("NA NA", "string"),
        ("9007199254740993 1", "int64"),
        ("17031081700.0 1.0", "int64"),
        ("16777217 0.5", {"raw": "float64"}),
        ("1e300 0.5", {"raw": "float64"}),
        ("1e-60 0.5", {"raw": "float64"}),
        ("6.02e23 0.5", "float32"),
        ("12345678901234567890 1", "string"),
        ("9007199254740993 0.5", "string"),
        ("2024-01-05 2024-01-06", "string"),
    ],
)
def test_column_type_inference(mill, cells, feature):
    spec, outcome = drafted(mill, "a.csv", "n,x\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    assert spec["features"]["x"] == feature
    assert len(outcome.records) == len(cells.split())


def test_late_rows_affect_the_types(mill, tiny_pieces):
    rows = "1,1,1,1\n" * 12_000 + "0.5,,x,01\n"
    spec, outcome = drafted(mill, "a.csv", "a,b,c,d\n" + rows)
    assert spec["features"] == {"a": "float32", "b": {"type": "int64", "optional": True}, "c": "string", "d": "string"}
    assert outcome.records[-1] == {"a": [0.5], "c": [b"x"], "d": [b"01"]}


def test_a_draft_says_when_it_saw_only_a_sample(mill, monkeypatch, tiny_pieces):
    monkeypatch.setattr("recordmill.pipeline.draft.sample.SAMPLE_BYTES", 1000)
    assert "from the first" in draft_spec(str(mill.write("a.csv", "a,b\n" + "1,2\n" * 50_000))).text()


def test_odd_names_survive_yaml(mill):
    names = ["no", "true", "null", "007", "1e3", "a: b", "#x", "it's", 'say "hi"', "a,b", "<<", "*x", "é ü", "- x"]
    names += ["a\nb", "\x1b[31m", "x\x85y", "a\\b", "{k}", "N", "n", "~", "1_000", "\U0001f600", "_1"]
    header = ",".join('"' + name.replace('"', '""') + '"' for name in names)
    spec, outcome = drafted(mill, "2024 [v2] données (1).csv", f"{header}\n{','.join(['5'] * len(names))}\n")
    assert outcome.records == [{name: [5] for name in names}]
    assert spec["name"] == "2024_v2_données_1"


def test_rows_that_cannot_be_read_are_named_and_stop_the_build(mill):
    draft = draft_spec(str(mill.write("a.csv", "n,t\n1,x\n2\n3,y\n4,z\n")))
    assert "line 3: expected 2 fields" in draft.warnings[0]
    with pytest.raises(CheckError, match="1 of 4 rows were rejected"):
        mill.build(draft.text())
    assert mill.build(re.sub(r"# (checks:|  max_rejected)", r"\1", draft.text())).column("n") == [[1], [3], [4]]


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "utf-16"])
def test_an_encoding_is_asked_for_and_never_guessed(mill, encoding):
    path = mill.write("a.csv", ("n,t\n" + "1,x\n" * 30_000 + "2,é\n").encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        draft_spec(str(path))
    assert drafted(mill, "a.csv", encoding=encoding)[1].values("t")[-1] == "é"


def test_a_stated_format_overrides_detection(mill):
    assert drafted(mill, "a.csv", "n,t\n1,x\n", source_format="lines")[1].values("text") == ["n,t", "1,x"]
    with pytest.raises(SpecError, match="did you mean 'jsonl'"):
        draft_spec(str(mill.folder / "a.csv"), "jsonll")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "\n\n", "no columns"),
        ("a.xlsx", b"PK\x03\x04....", "Excel workbook"),
        ("a.bin", b"\x07\x01\x02\x00\x09" * 9, "neither text nor"),
        ("a.json", '{\n"a": 1}', "no array of objects"),
    ],
)
def test_unusable_input_is_refused(mill, name, content, message):
    with pytest.raises(InputError, match=message):
        draft_spec(str(mill.write(name, content)))


def test_json_with_gaps_objects_and_lists(mill):
    rows = [
        {"id": "007", "x": 1, "v": [1, 2], "tags": ["a"], "who": {"age": 3}, "box": [{"w": 1}], "grid": [[1], [2, 3]]},
        {"id": "8", "x": 2.5, "v": [3, 4], "tags": [], "box": [], "grid": [], "late": True, "nothing": {}},
    ]
    spec, outcome = drafted(mill, "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert spec["features"]["v"] == {"type": "int64", "shape": [2]}
    assert outcome.records == [
        {"id": [b"007"], "x": [1], "v": [1, 2], "tags": [b"a"], "who_age": [3], "box_w": [1], "grid": [[1], [2, 3]]},
        {"id": [b"8"], "x": [2.5], "v": [3, 4], "tags": [], "box_w": [], "grid": [], "late": [1]},
    ]


def saved(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


NAMED, PARALLEL = {"n": [1, 2], "v": [[0.5, 1.0], [2.0, 3.0]]}, ([1, 2], [[0.5, 1.0], [2.0, 3.0]])


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("parquet", saved(lambda file: pq.write_table(pa.table(NAMED), file))),
        ("npz", saved(lambda file: np.savez(file, **NAMED))),
        ("pickle", pickle.dumps(NAMED)),
        ("pickle", pickle.dumps(PARALLEL)),
        ("pickle", b"".join(map(pickle.dumps, PARALLEL))),
    ],
    ids=["parquet", "npz", "dict", "tuple", "dumps"],
)
def test_binary_formats_are_detected_by_content(mill, kind, content):
    spec, outcome = drafted(mill, "data", content)
    assert spec["source"]["format"] == kind
    assert [[record[name] for name in spec["features"]] for record in outcome.records] == [
        [[1], [0.5, 1]],
        [[2], [2, 3]],
    ]


def test_the_largest_set_of_equally_long_npz_arrays_is_chosen(mill):
    arrays = {"x_test": np.ones((2, 4)), "y_test": [0, 1], "x": np.ones((3, 2, 2)), "y": [5, 6, 7], "rate": 8}
    spec, outcome = drafted(mill, "a.npz", saved(lambda file: np.savez(file, **arrays)))
    assert spec["features"] == {"x": {"type": "float32", "shape": [2, 2]}, "y": "int64"}
    assert outcome.values("y") == [5, 6, 7]


def test_folders_of_arrays_sounds_and_texts(mill):
    soundfile = pytest.importorskip("soundfile")
    for size in (1, 2):
        mill.write(f"frames/{size}.npy", saved(lambda file, size=size: np.save(file, np.ones((size, 3)))))
        soundfile.write(mill.write(f"clips/{size}.wav", b""), np.zeros(800 * size), 8000 * size)
        mill.write(f"reviews/{size}/a.txt", "text")
    assert drafted(mill, "frames")[1].column("array") == [[np.ones(size).tobytes()] for size in (3, 6)]
    assert [len(clip) for clip in drafted(mill, "clips")[1].column("audio")] == [1600, 1600]
    assert drafted(mill, "reviews")[1].values("label") == [0, 1]


def test_a_folder_of_images_is_labelled_by_its_folders(mill):
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 8))
    for name, kind in (("dog/1.JPG", "JPEG"), ("cat/2.png", "PNG"), ("cat/3.png", "PNG")):
        mill.write(f"pets [1]/{name}", saved(lambda file, kind=kind: image.save(file, kind)))
    for name in ("README.md", "cat/.DS_Store", "cat/._2.png", "dog/broken.png"):
        mill.write(f"pets [1]/{name}", "not an image")
    spec, outcome = drafted(mill, "pets [1]")
    assert list(zip(outcome.values("name"), outcome.values("label"), strict=True)) == [
        ("2.png", 0),
        ("3.png", 0),
        ("1.JPG", 1),
    ]
    assert "checks" not in spec


def test_the_hints_work_once_uncommented(mill):
    rows = "".join(f"line number {n} here,{'ab'[n % 2]},你好{n}\n" for n in range(20))
    text = draft_spec(str(mill.write("a.csv", "My Text,kind,zh\n" + rows))).text()
    outcome = convert(mill, re.sub(r"(?m)^# (?=  |vocabularies:|steps:|splits:|output:)", "", text))
    record = outcome.records[0]
    assert [outcome.tokens("words")[index] for index in record["My Text_ids"]] == record["My Text"][0].decode().split()
    assert outcome.tokens("kind") == ["a", "b"]
    assert outcome.tokens("characters")[record["zh_ids"][0]] == "你"


@pytest.mark.parametrize(
    ("spec", "path"), [("spec.yaml", "data/a.csv"), ("data/spec.yaml", "a.csv"), ("x/s.yaml", None)]
)
def test_the_path_works_from_where_the_draft_is_saved(mill, monkeypatch, spec, path):
    file = mill.write("data/a.csv", "n\n1\n")
    monkeypatch.chdir(mill.folder)
    with mill.write(spec, "").open("w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        text = draft_spec("data/a.csv").text()
    assert parse_yaml(text, spec)[0]["source"]["path"] == (path or str(file))


def test_the_command_prints_a_draft_without_loading_beam(mill):
    mill.write("a.csv", "n\n1\n")
    command = [sys.executable, "-X", "importtime", "-m", "recordmill.pipeline", "init", "a.csv"]
    done = subprocess.run(command, cwd=mill.folder, capture_output=True, text=True, check=True)
    assert "apache_beam" not in done.stderr
    assert convert(mill, done.stdout).values("n") == [1]


@pytest.mark.parametrize(
    ("name", "kind", "records"),
    [
        ("captions/coco/captions_val2017.json", "json", 395),
        ("chinese/asap_dev_sample.csv", "csv", 100),
        ("conll/wikigold.conll.txt", "conll", 1696),
        ("conll/en_ewt-ud-dev.conllu", "conllu", 2001),
        ("fasta/NC_000932.faa", "fasta", 85),
        ("jsonl/iiw400.jsonl", "jsonl", 400),
        ("parallel/tatoeba_cmn.txt", "tsv", 15_000),
        ("pickle/ind.cora.y", "pickle", 140),
        ("ratings/movietweetings/movies.dat", "csv", 10_506),
        ("sentiment/poem_train.tsv", "tsv", 892),
        ("tabular/penguins_raw.csv", "csv", 344),
        ("text/alice_11-0.txt", "lines", 2791),
        ("tfrecord/tfx_taxi.tfrecord.gz", "tfrecord", 424),
        ("tfrecord/torchdata_sequence_example.tfrecord", "tfrecord", 4),
        ("images/grocery", "files", 29),
        ("audio", "files", 20),
    ],
)
def test_real_inputs(mill, data, name, kind, records):
    spec, outcome = drafted(mill, data / name)
    assert (spec["source"]["format"], len(outcome.records), outcome.rejects) == (kind, records, [])
