"""A corpus of several sources on the stand-ins for the stores and for Dataflow, against a local build."""

import io
import json
import random
import zipfile

import pytest

from recordmill.pipeline import build
from recordmill.transforms.storage import storage
from support import commands, emulators
from support.corpora import text_of
from support.emulators import files_of, outcome, run_staged, staged

gcs, s3, dataflow, run = emulators.gcs, emulators.s3, emulators.dataflow, commands.run
TEXTS = [text_of(random.Random(seed), 30) for seed in range(40)]
SPEC = {
    "name": "corpus",
    "sources": {
        "web": {"format": "lines", "path": "web/*.txt"},
        "books": {"format": "csv", "path": "books.csv", "steps": [{"derive": {"text": "body"}}]},
    },
    "vocabularies": {"words": {"tokenizer": "words"}},
    "steps": [
        {"near_dedupe": {"from": "text"}},
        {"decontaminate": {"from": "text", "source": {"format": "lines", "path": "test.txt"}}},
        {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}},
        {"resample": {"by": "_source", "shares": "equal", "weight": "len(ids)"}},
        {"pack": {"columns": ["ids"], "length": 64, "how": "concatenate", "shuffle": True}},
    ],
    "features": {"ids": {"type": "int64", "shape": [64]}},
    "output": {"format": "arrayrecord", "shuffle": True, "shards": 2},
}
DROPPED = [
    ("web/0.txt", 4, "steps[1] decontaminate", {"file": "test.txt", "line": 1}),
    ("web/1.txt", 1, "steps[0] near_dedupe", {"file": "web/0.txt", "line": 15}),
    ("books.csv", 2, "steps[0] near_dedupe", {"file": "web/1.txt", "line": 16}),
]


def write_corpus(folder):
    files = {"web/0.txt": TEXTS[:15], "web/1.txt": TEXTS[14:30], "books.csv": ["body", *TEXTS[29:]]}
    for name, lines in (files | {"test.txt": TEXTS[3:4], "spec.yaml": [json.dumps(SPEC)]}).items():
        storage.write_bytes(f"{folder}/{name}", "".join(f"{line}\n" for line in lines).encode())
    return f"{folder}/spec.yaml"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    pytest.importorskip("array_record")
    folder = tmp_path_factory.mktemp("corpus")
    return build(write_corpus(folder), folder / "out", workers=1)


def check(result, local, run):
    assert outcome(result.path) == outcome(local.path)  # This has each shard's checksum.
    files = files_of(result.path)
    lines = b"".join(content for name, content in files.items() if name.startswith("dropped/")).splitlines()
    assert [tuple(json.loads(line).values()) for line in lines] == DROPPED
    assert b"dropped: books.csv, line 2" in files["report.html"]
    assert run("verify", result.path)[0] == 0


def test_on_a_store(local, s3, run):
    check(build(write_corpus(s3), f"{s3}/out", workers=3), local, run)


def test_on_dataflow(local, gcs, dataflow, run, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.beam.staging.INLINE_BYTES", 0)
    result = build(write_corpus(gcs), f"{gcs}/out", wait=False, beam_args=dataflow.flags)
    (job,) = dataflow.jobs
    wheel = zipfile.ZipFile(io.BytesIO(staged(job, staged(job, "extra_packages.txt").decode().strip())))
    [metadata] = [name for name in wheel.namelist() if name.endswith("/METADATA")]
    assert b"Requires-Dist: array-record" in wheel.read(metadata)
    run_staged(job)
    check(result, local, run)
