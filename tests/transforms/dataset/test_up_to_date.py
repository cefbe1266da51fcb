"""When a build is skipped as up to date, and what happens if an input changes while it runs."""

import os
import subprocess
import sys

import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import InputError
from recordmill.transforms.plan.inputs import fingerprint, list_inputs, with_media
from support import nightly
from support.nightly import PLAIN

night = nightly.night


def fingerprint_of(spec, limit=None, inputs=()):
    spec = resolve_spec(spec, inputs)
    return fingerprint(spec, with_media(spec, list_inputs(spec)), limit)


@pytest.fixture
def everything(night):
    """A spec that names every kind of input."""
    for name in ("step.py", "other.csv", "given.txt", "tokenizer.json", "media/deep/a.jpg"):
        night.write(name, "1")
    night.define(
        vocabularies={"given": {"file": "given.txt"}, "hub": {"tokenizer": {"huggingface": "tokenizer.json"}}},
        steps=[
            {"python": "step.py:run"},
            {"join": {"source": {"format": "csv", "path": "other.csv"}, "key": "x"}},
            {"load": {"from": "text", "to": "image", "as": "image"}},
        ],
    )
    return night


def test_an_unchanged_build_says_so_without_importing_beam(night):
    first = night.build()
    program = (
        "import atexit, sys; from recordmill.pipeline.cli import main; "
        "atexit.register(lambda: print({'apache_beam', 'pandas', 'duckdb'} & set(sys.modules))); main()"
    )
    flags = "--runner DataflowRunner --project p --region r --temp_location gs://b/t --max_num_workers=9"
    command = [sys.executable, "-c", program, "build", "../spec.yaml", "--output", ".", *flags.split()]
    done = subprocess.run(command, cwd=night.out, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        f"The spec and its inputs are unchanged, so {first.path} is up to date. --force builds anyway.",
        "set()",
    ]
    assert night.command("build", "--forse")[::2] == (2, "error: unknown flag '--forse'; did you mean '--force'?\n")
    assert night.build(force=True).version == night.current != first.version


@pytest.mark.parametrize(
    "name", ["in.csv", "step.py", "other.csv", "given.txt", "tokenizer.json", "media/deep/a.jpg", "media/new.png"]
)
def test_every_input_is_in_the_fingerprint(everything, name):
    before = fingerprint_of(everything.spec)
    everything.write(name, "2")
    assert fingerprint_of(everything.spec) != before


def test_the_spec_the_limit_and_the_release_are_in_the_fingerprint(night, monkeypatch):
    fingerprints = [fingerprint_of(night.spec), fingerprint_of(night.spec, limit=1)]
    night.define(seed=1)
    fingerprints.append(fingerprint_of(night.spec))
    monkeypatch.setattr("recordmill.transforms.plan.inputs.release", lambda: "99")
    assert len({*fingerprints, fingerprint_of(night.spec)}) == 4


def test_path_spellings_logs_and_nearby_datasets_are_not_in_the_fingerprint(everything, monkeypatch):
    before, folder = fingerprint_of(everything.spec), everything.folder
    version = "20300101-000000-000000-abcd"
    for name in ("step.py", "build.log", ".git/index", "out/CURRENT", f"out/{version}/shard", f"out/{version}.lease"):
        everything.write(name, "1")
    everything.spec.write_text(everything.spec.read_text() + "\n# A comment.\n")
    (folder / ".link").symlink_to(folder)
    monkeypatch.chdir(folder / "media")
    assert (
        fingerprint_of("../spec.yaml")
        == fingerprint_of("../.link/spec.yaml")
        == fingerprint_of(everything.spec, inputs=["../i*.csv"])
        == before
    )


@pytest.mark.parametrize("lost", ["n-train.tfrecord-00000-of-00001", "manifest.json"])
def test_a_damaged_version_is_not_up_to_date(night, lost):
    night.define(checks={"max_shrink": 1})  # A damaged manifest leaves no sizes to compare.
    night.build()
    night.feed("c")
    with open(f"{night.build().path}/{lost}", "r+b") as file:
        file.truncate(5)
    assert (night.build().status, night.tokens()) == ("published", ["a", "b", "c"])


@pytest.mark.parametrize("name", ["in.csv", "media/a.bin", "step.py"])
def test_an_input_that_changes_during_a_build_fails_it(night, name):
    night.feed("a.bin")
    night.write("media/a.bin", "old")
    night.write(
        "step.py", f"import os\ndef run(batch):\n    os.utime({str(night.folder / name)!r})\n    return batch\n"
    )
    night.define(
        **PLAIN | {"steps": [{"load": {"from": "text", "to": "text", "root": "media"}}, {"python": "step.py:run"}]}
    )
    with pytest.raises(InputError, match=f"{name},? changed or vanished while the build ran"):
        night.build()
    assert os.listdir(night.out) == []


def test_media_that_arrive_during_a_build_wait_for_the_next(everything):
    spec = resolve_spec(everything.spec)
    input_snapshot = with_media(spec, list_inputs(spec)).input_snapshot()
    everything.write("media/new.jpg", "1")
    input_snapshot.check(everything.out)
    os.remove(everything.folder / "media/deep/a.jpg")
    with pytest.raises(InputError, match="changed or vanished"):
        input_snapshot.check(everything.out)


def test_a_log_of_the_build_among_the_media_is_no_input(everything):
    everything.define(steps=[{"load": {"from": "text", "to": "content", "root": "media"}}])
    before, original = fingerprint_of(everything.spec), os.dup(2)
    with open(everything.folder / "media" / "progress", "w") as log:
        os.dup2(log.fileno(), 2)
        try:
            during = fingerprint_of(everything.spec)
        finally:
            os.dup2(original, 2)
            os.close(original)
    assert before == during != fingerprint_of(everything.spec)
