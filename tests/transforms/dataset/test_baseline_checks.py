"""The checks against the current version, and what keeps ids and fitted values stable between builds."""

import json
import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline import build
from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import CheckError, RecordmillError, SpecError
from recordmill.transforms.dataset import history, versions
from recordmill.transforms.dataset.baseline import Baseline
from support import nightly
from support.nightly import PLAIN, SPEC
from support.specs import lookup

night = nightly.night

FIXTURES = Path(__file__).parents[2] / "fixtures"
SCALE = {"scale": {"from": "x", "how": "range"}}


def labels(*more_steps, **options):
    return {
        "vocabularies": {"v": options},
        "steps": [lookup("text", "id", "v"), *more_steps],
        "features": {"x": "float32", "text": "string", "id": "int64"},
    }


def column(night, name):
    return open_dataset(night.out).to_pandas()[name].tolist()


def ids(night):
    return dict(zip(column(night, "text"), column(night, "id"), strict=True))


def test_ids_that_would_move_are_refused_until_stable_is_set(night):
    night.define(**labels())
    night.feed("cat", "dog")
    night.build()
    night.feed("cat", "dog", "eel")
    appended = night.build().version
    night.feed("cat", "dog", "eel", "ant")
    status, _, err = night.command("build")
    assert (status, night.current) == (3, appended)
    assert all(text in err for text in ("id 0 was 'cat' and would be 'ant'", "`stable: true`", "`stable: false`"))
    night.define(**labels(stable=True))
    night.build()
    assert ids(night) == {"cat": 0, "dog": 1, "eel": 2, "ant": 3}
    night.define(**labels(stable=False))
    night.build()
    assert ids(night) == {"ant": 0, "cat": 1, "dog": 2, "eel": 3}
    # One build with `stable: false` does not make the next build's spec count as changed.
    night.define(**labels())
    night.feed("bee", "cat")
    with pytest.raises(CheckError, match="would move"):
        night.build()
    night.define(**labels(), seed=1)
    assert night.build().status == "published"


@pytest.mark.parametrize(
    ("options", "more", "warns"),
    [
        ({}, {}, True),
        ({"stable": False}, {}, False),
        ({"stable": True}, {}, False),
        ({}, {"fitted_from": "current"}, False),
    ],
)
def test_an_edit_that_moves_ids_gives_a_warning(night, options, more, warns):
    night.define(**labels(**options), **more)
    night.feed("ant", "cat", "dog")
    first = night.build().version
    spec = labels(**options)
    night.define(**spec | {"steps": [{"filter": "x > 0"}, *spec["steps"]]}, **more)
    status, out, err = night.command("build", "--json")
    expected = (
        "the spec changed, and the vocabulary v gave another meaning to 2 of 3 ids, so a model that was trained on "
        f"{first} does not fit this version; to get the earlier ids back, run `recordmill rollback`, give the "
        "vocabulary `stable: true`, and build with --force"
    )
    assert (status, json.loads(out)["warnings"], f"warning: {expected}" in err) == (0, [expected] * warns, warns)
    if warns:
        assert night.command("build", "--set", f"fitted_from=out/{first}")[0] == 0
        assert ids(night) == {"cat": 1, "dog": 2}


def test_the_advice_of_the_warning_works_after_an_edit_of_the_vocabulary(night):
    night.feed("ant", "cat", "cat", "dog", "dog")
    night.define(**labels(reserved=["<pad>", "<unk>"], min_count=2))
    night.build()
    earlier = ids(night)
    night.define(**labels(reserved=["<pad>", "<unk>"]))
    assert "run `recordmill rollback`" in night.build().manifest.warnings[0]
    night.command("rollback")
    night.define(**labels(reserved=["<pad>", "<unk>"], stable=True))
    assert night.build(force=True).manifest.warnings == []
    assert ids(night) == earlier | {"ant": 4}


def test_an_edit_that_keeps_ids_gives_no_warning(night):
    night.define(**labels())
    night.feed("cat")
    night.build()
    night.feed("cat", "dog")
    spec = labels(lookup("text", "other", "new"))
    night.define(**spec | {"vocabularies": {"v": {}, "new": {}}})
    assert night.build().manifest.warnings == []


def test_a_renamed_vocabulary_is_compared_through_its_feature(night):
    night.define(**labels(stable=True))
    night.feed("cat")
    night.build()
    night.feed("ant", "cat")
    night.define(**labels() | {"vocabularies": {"w": {"stable": True}}, "steps": [lookup("text", "id", "w")]})
    [warning] = night.build().manifest.warnings
    assert (
        "the vocabulary w (which replaces v) gave another meaning to 1 of 1 ids" in warning
        and "rollback" not in warning
    )


def test_an_edit_warns_of_moved_buckets_and_of_ids_that_cannot_be_compared(night):
    night.feed("a", "a", "b")
    night.define(**labels(min_count=2, unknown={"buckets": 2}))
    night.build()
    night.define(**labels(unknown={"buckets": 2}))
    built = night.build()
    assert "another meaning to the buckets for unknown tokens" in built.manifest.warnings[0]
    Path(built.path, "vocabularies/v.parquet").unlink()
    night.define(**labels())
    assert "may have other ids" in night.build().manifest.warnings[0]


@pytest.mark.parametrize(("reused", "stable"), [(False, None), (True, None), (True, True)])
def test_ids_from_a_file_or_another_dataset_do_not_move(night, reused, stable):
    options, more = ({}, {"fitted_from": "other"}) if reused else ({"file": "tokens.txt"}, {})

    def offer(*tokens):
        (night.folder / "tokens.txt").write_text("\n".join(tokens))
        if reused:
            night.define(**labels(stable=False))
            night.feed(*tokens)
            build(night.spec, night.folder / "other", workers=1)
        night.define(**labels(**options, stable=stable), **more)
        night.feed("cat", "dog")

    for tokens in (["cat", "dog"], ["cat", "dog", "eel"]):
        offer(*tokens)
        night.build()
    offer("ant", "cat", "dog")
    with pytest.raises(CheckError, match=r"id 0 was 'cat' and would be 'ant'.*`fitted_from: current`.*`stable: false`"):
        night.build()
    night.define(**labels(**options, stable=stable), fitted_from="current")
    night.build()
    assert ids(night) == {"cat": 0, "dog": 1}
    night.define(**labels(**options, stable=False), **more)
    for tokens in (["ant", "cat", "dog"], ["ant", "bee", "cat", "dog"]):
        stable = False
        offer(*tokens)
        night.build()
        assert ids(night)["cat"] == tokens.index("cat")


def test_refitting_moves_ids_but_leaves_the_other_checks_on(night):
    night.define(**labels(reserved=["<unk>"]), fitted_from="current")
    night.feed(*"b" * 100)
    night.build()
    night.feed("b")
    status, _, err = night.command("build", "--set", "fitted_from=null")
    assert (status, "from 100 records to 1" in err) == (3, True)
    night.feed(*"a" * 100)
    assert night.command("build", "--set", "fitted_from=null")[0] == 0
    night.feed("c")
    with pytest.raises(CheckError, match=r"max_shrink.*\n.*max_unknown_rise"):
        night.build()


def test_a_trained_vocabulary_is_kept_by_fitted_from(night):
    pytest.importorskip("sentencepiece")
    night.define(vocabularies={"words": {"tokenizer": "bpe", "size": 270}})
    night.feed("one two three four five six seven eight nine ten")
    night.build()
    night.feed("alpha beta gamma delta epsilon zeta eta theta iota kappa")
    with pytest.raises(CheckError, match=r"`fitted_from: current`.*`stable: false`"):
        night.build()


def test_stable_keeps_the_ids_of_the_buckets(night):
    spec = labels(stable=True, min_count=2, unknown={"buckets": 2})
    night.define(**spec)
    night.feed("a", "a", "odd", "rare")
    night.build()
    before = ids(night)
    for new in ("bb", "bbcc"):
        night.feed("a", "a", "odd", "rare", *new)
        night.build()
        assert ids(night) == before | dict(zip(sorted(set(new)), (3, 4), strict=False))
    dataset = open_dataset(night.out)
    assert {before["odd"], before["rare"]} <= {1, 2}
    assert (dataset.transform({"text": "odd"}, "id"), dataset.tokenizer("id").size) == ({"id": before["odd"]}, 5)
    night.define(**labels(stable=True, min_count=2, unknown={"buckets": 3}))
    with pytest.raises(SpecError, match="buckets: 2"):
        night.build()


def test_stable_ids_do_not_depend_on_the_clock(night, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(hours=8)

    for clock, text in zip((Ahead, datetime, datetime), "mza", strict=True):
        monkeypatch.setattr(versions, "datetime", clock)
        night.feed(text)
        night.build()
    assert night.tokens() == ["m", "z", "a"]


def test_fitted_from_current_keeps_fits_while_stable_vocabularies_grow(night):
    night.define(**labels(SCALE, stable=True), fitted_from="current")
    night.feed("b", "c", xs=[0, 10])
    night.build()
    night.feed("b", "a", xs=[5, 20])
    night.build()
    assert (ids(night), column(night, "x")) == ({"b": 0, "a": 2}, [0.5, 2])
    night.define(**labels({"derive": {"x": "log10(x::DOUBLE)"}}, SCALE, stable=True), fitted_from="current")
    with pytest.raises(SpecError, match=r"'x' is computed differently.*fitted_from=null"):
        night.build()
    assert night.command("build", "--set", "fitted_from=null")[0] == 0
    assert column(night, "x") == [0, 1]


def test_a_trial_neither_replaces_a_full_build_nor_binds_one(night):
    spec = labels(SCALE, stable=True) | {"checks": {"max_drift": 0}}
    night.define(**spec, fitted_from="current")
    night.feed("z", "y", "a", xs=[0, 1, 4])
    night.build(limit=2)
    night.define(**spec, fitted_from="out")
    with pytest.raises(SpecError, match="is a trial"):
        build(night.spec, night.folder / "other", workers=1)
    night.define(**spec, fitted_from="current")
    full = night.build().version
    assert (ids(night), column(night, "x")) == ({"a": 0, "y": 1, "z": 2}, [0, 0.25, 1])
    status, _, err = night.command("build", "--limit", "2", "--force")
    assert (status, "--output trial" in err, night.current) == (3, True, full)
    with pytest.raises(RecordmillError, match="no earlier version"):
        history.roll_back(night.out)


def test_a_split_may_lose_half_of_its_records_by_default(night):
    def build_with(records, **changes):
        night.define(**PLAIN | changes)
        night.feed(*"a" * records)
        return night.build()

    build_with(200)
    with pytest.raises(CheckError, match=r"from 200 records to 99.*\n.*--set checks.max_shrink=1"):
        build_with(99, name="renamed")
    build_with(100)
    build_with(49, seed=1)  # Another spec.
    with pytest.raises(CheckError, match="max_shrink"):
        build_with(1, seed=2, checks={"max_shrink": "90%"})
    assert build_with(1, seed=1).status == "published"  # A small split.


@pytest.mark.parametrize("unknown", ["token", {"buckets": 2}, "drop"])
def test_a_rise_in_unknown_ids_is_refused(night, unknown):
    options = {"tokenizer": "whitespace", "stable": True, "size": 2, "unknown": unknown}
    night.define(vocabularies={"words": options})
    night.feed("a b a b", "a b a b")
    night.build()
    night.feed("a b c d", "a b c d")
    with pytest.raises(CheckError, match=r"unknown ids in ids went from 0.0% to 50.0%.*max_unknown_rise \(25%\)"):
        night.build()
    night.define(vocabularies={"words": options}, checks={"max_unknown_rise": "50%"})
    assert night.build().status == "published"


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("statistics.json", "from 100 records to 1"),
        ("spec.yaml", "from 100 records to 1"),
        ("manifest.json", "cannot be compared, because its manifest.json is missing"),
    ],
)
def test_damage_to_the_current_version_skips_no_check(night, lost, message):
    night.define(**PLAIN)
    night.feed(*"a" * 100)
    Path(night.build().path, lost).unlink()
    night.feed("a")
    with pytest.raises(CheckError, match=message):
        night.build()
    status, _, err = night.command("build", "--set=checks.max_shrink=1", "--set=checks.max_drift=0.99")
    assert (status, "--set checks.max_drift=1" in err) == ((0, False) if lost == "spec.yaml" else (3, True))


@pytest.mark.parametrize(
    ("changes", "unchanged"),
    [
        ({"name": "other", "checks": {"min_records": 5}}, True),
        ({"source": {"format": "csv", "path": ["a/*.csv", "b.csv"], "last": {"files": 2}}}, True),
        ({"seed": 0, "output": {}}, True),
        ({"source": {"format": "csv", "path": {"train": "a.csv", "test": "b.csv"}}}, False),
        ({"source": SPEC["source"] | {"skip_rows": 1}}, False),
        ({"steps": [{"filter": "x > 1"}, *SPEC["steps"]]}, False),
        ({"output": {"shuffle": True}}, False),
    ],
)
def test_what_counts_as_an_unchanged_spec(night, changes, unchanged):
    night.write("old/spec.yaml", json.dumps(SPEC))
    night.define(**changes)
    assert Baseline(str(night.folder / "old")).has_spec(resolve_spec(night.spec)) == unchanged


@pytest.mark.parametrize("version", [1, 2])
def test_a_spec_that_an_earlier_release_stored_counts_as_unchanged(tmp_path, version):
    dataset = FIXTURES / f"format-{version}"
    folder = shutil.copytree(dataset / versions.current_version(str(dataset)), tmp_path / "version")
    text = (folder / "spec.yaml").read_text()
    same, other = tmp_path / "same.yaml", tmp_path / "other.yaml"
    same.write_text(text)
    other.write_text(text + "seed: 7\n")
    assert [Baseline(str(folder)).has_spec(resolve_spec(path)) for path in (same, other)] == [True, False]
    (folder / "spec.yaml").write_text(text + "splits: {fractions: {a: 0.5, b: 0.5}, no_longer_a_key: 1}\n")
    assert Baseline(str(folder)).has_spec(resolve_spec(same))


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
