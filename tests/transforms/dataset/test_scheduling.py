"""Building again: what counts as a change, stable vocabularies, and the checks against the current version."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import CheckError, InputError
from recordmill.schemas.statistics import FeatureStatistics, Frequency
from recordmill.transforms.dataset import history
from recordmill.transforms.dataset.drift import Observed, measure_drift
from recordmill.transforms.plan.inputs import fingerprint, list_inputs, with_media
from recordmill.transforms.stats.numbers import NumberSummary
from support import nightly
from support.nightly import PLAIN

night = nightly.night


def mark(spec, limit=None, inputs=()):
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
    before = mark(everything.spec)
    everything.write(name, "2")
    assert mark(everything.spec) != before


def test_so_are_the_spec_the_limit_and_the_release(night, monkeypatch):
    marks = [mark(night.spec), mark(night.spec, limit=1)]
    night.define(seed=1)
    marks.append(mark(night.spec))
    monkeypatch.setattr("recordmill.transforms.plan.inputs.release", lambda: "99")
    assert len({*marks, mark(night.spec)}) == 4


def test_spelling_logs_and_datasets_nearby_are_not(everything, monkeypatch):
    before, folder = mark(everything.spec), everything.folder
    version = "20300101-000000-000000-abcd"
    for name in ("step.py", "build.log", ".git/index", "out/CURRENT", f"out/{version}/shard", f"out/{version}.lease"):
        everything.write(name, "1")
    everything.spec.write_text(everything.spec.read_text() + "\n# A comment.\n")
    (folder / ".link").symlink_to(folder)
    monkeypatch.chdir(folder / "media")
    assert mark("../spec.yaml") == mark("../.link/spec.yaml") == mark(everything.spec, inputs=["../i*.csv"]) == before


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
    watched = with_media(spec, list_inputs(spec)).watched()
    everything.write("media/new.jpg", "1")
    watched.check(everything.out)
    os.remove(everything.folder / "media/deep/a.jpg")
    with pytest.raises(InputError, match="changed or vanished"):
        watched.check(everything.out)


def test_a_log_of_the_build_among_the_media_is_no_input(everything):
    everything.define(steps=[{"load": {"from": "text", "to": "content", "root": "media"}}])
    before, original = mark(everything.spec), os.dup(2)
    with open(everything.folder / "media" / "progress", "w") as log:
        os.dup2(log.fileno(), 2)
        try:
            during = mark(everything.spec)
        finally:
            os.dup2(original, 2)
            os.close(original)
    assert before == during != mark(everything.spec)


def test_a_stable_vocabulary_keeps_every_id_that_was_ever_published(night):
    night.build()
    night.feed("z z z b")
    night.build()
    assert night.tokens() == ["a", "b", "z"]
    history.roll_back(night.out)
    assert [each.note for each in history.prune(night.out, 0)] == [
        "the stable vocabulary words extends it",
        "it is current",
    ]
    night.feed("never")
    night.define(checks={"min_records": 9})
    with pytest.raises(CheckError, match="min_records"):
        night.build(force=True)
    night.define()
    night.feed("y")
    night.build(force=True)
    assert night.tokens() == ["a", "b", "z", "y"]


def test_checks_against_the_current_version(night):
    night.define(**PLAIN, checks={"max_shrink": "20%", "max_drift": 0.25})
    night.feed(*"aaaaabbbbb", xs=[1] * 10)
    first = night.build().version

    night.feed(*"aaaaaab", xs=[1, 1, 1, 1, 5, 5, 5])
    status, out, err = night.command("build", "--json")
    assert (status, json.loads(out)["status"], json.loads(out)["exit_status"]) == (3, "failed", 3)
    assert err.splitlines()[-4:-1] == [
        "  the split train went from 10 records to 7: a loss of 30%, over checks.max_shrink (20%)",
        "  the feature x drifted by 0.4286, over checks.max_drift (0.25): "
        "the share of values up to 1 went from 100.0% to 57.1%",
        "  the feature text drifted by 0.3571, over checks.max_drift (0.25): the share of 'b' went from 50.0% to 14.3%",
    ]
    status, _, err = night.command("build", "--set", "features.x=float32")
    assert (status, "x went from int64 to float32" in err, "checks.allow_schema_change" in err) == (3, True, True)
    assert sorted(os.listdir(night.out)) == [first, "CURRENT"]

    night.feed(*"aaaaaabb", xs=[1] * 8)  # On both limits.
    status, out, _ = night.command(
        "build", "--json", "--set=features.x=float32", "--set=checks.allow_schema_change=true"
    )
    result = json.loads(out)
    assert (status, result["status"], result["version"], result["records"]) == (0, "published", night.current, 8)
    assert result["rows"] == {"read": 8, "rejected": 0, "filtered": 0}


def test_ids_drift_by_their_tokens(night):
    night.define(vocabularies={"words": {"tokenizer": "whitespace"}}, checks={"max_drift": {"ids": 0.5}})
    night.build()
    night.feed("c d")
    with pytest.raises(CheckError, match=r"ids drifted by 1, .* the share of 'a' and 1 more went from 100.0% to 0.0%"):
        night.build()


def observed(values):
    """As two uneven splits."""
    splits = []
    for part in np.split(values, [len(values) * 9 // 10]):
        summary = NumberSummary(4096)
        summary.add(part, 0)
        splits.append(FeatureStatistics(count=len(part), missing=0, **summary.describe()))
    return Observed(splits, categorical=False)


@pytest.mark.parametrize("shift", [0, 0.3, 1, 9])
@pytest.mark.parametrize("kind", ["normal", "skewed", "stars", "counts"])
def test_drift_is_close_to_kolmogorov_smirnov_and_never_above_it(kind, shift):
    random = np.random.default_rng(7)
    shape = {
        "normal": lambda x: x,
        "skewed": lambda x: np.exp(3 * x),
        "stars": lambda x: np.round(x * 2) / 2,
        "counts": lambda x: np.exp(2 * x).astype(np.int64),
    }[kind]
    old, new = shape(random.normal(0, 1, 3000)), shape(random.normal(shift, 1, 2000))
    points = np.concatenate([old, new])
    exact = np.abs(np.subtract(*(np.searchsorted(np.sort(x), points, "right") / len(x) for x in (old, new)))).max()
    assert exact - 0.1 <= measure_drift(observed(old), observed(new)).distance <= exact + 1e-9


def test_drift_sees_missing_values_but_not_a_reordering_of_rare_ones():
    def strings(common, missing=0):
        commonest = [Frequency(value=value, count=10) for value in common]
        return Observed([FeatureStatistics(count=1000, missing=missing, values=1000, commonest=commonest)], True)

    assert measure_drift(strings("abc"), strings("xyz")).distance == 0
    assert str(measure_drift(strings("abc"), strings("abc", 1000))).endswith("lack it went from 0.0% to 50.0%")
