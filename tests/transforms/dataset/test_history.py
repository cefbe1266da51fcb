"""`versions`, `diff`, `rollback` and `prune`."""

import json
import os
import time
from pathlib import Path

import pytest

from recordmill.schemas import RecordmillError
from recordmill.transforms.dataset import history, leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.storage import storage
from support import nightly
from support.nightly import PLAIN

night = nightly.night


def three(night, **spec):
    night.define(**spec)
    names = []
    for count in (1, 2, 3):
        night.feed(*"abc"[:count])
        names.append(night.build().version)
    return names


def test_a_rollback_holds_builds_until_one_is_forced(night):
    first, second, third = three(night, **PLAIN)
    assert night.command("rollback")[0] == 0
    assert night.current == second
    status, _, err = night.command("build")
    assert (status, f"rolled back from {third} to {second}" in err, "--force" in err) == (3, True, True)
    assert [line.split()[1:3] + line.split()[5:] for line in night.command("versions")[1].splitlines()] == [
        ["published", "1"],
        ["current", "2", "builds", "are", "held", "until", "--force"],
        ["published", "3", "rolled", "back"],
    ]
    assert night.command("build", "--force")[0] == 0
    assert night.build().status == "unchanged"

    night.command("rollback")
    assert night.current == second  # Not the one that was found bad before.
    assert night.command("rollback", "nonsense")[0] == 2
    os.remove(f"{night.out}/{first}/n-train.tfrecord-00000-of-00001")
    assert "is missing or damaged" in night.command("rollback", first)[2]
    assert (night.command("rollback", third)[0], night.current) == (0, third)


def test_diff(night):
    night.define(vocabularies={"words": {"tokenizer": "whitespace"}})
    old = night.build().version
    assert "no version before" in night.command("diff")[2]
    night.feed("b b", "c \x1b[2J")
    features = nightly.SPEC["features"] | {"text": "string"}
    night.define(
        vocabularies={"words": {"tokenizer": "whitespace"}}, features=features, checks={"allow_schema_change": True}
    )
    new = night.build().version
    found = json.loads(night.command("diff", old, new, "--json")[1])
    assert found["records"] == {"train": {"old": 1, "new": 2}}
    assert found["schema"] == ["the feature text (string) is new"]
    assert {name: drift["distance"] for name, drift in found["drift"].items()} == {"x": 0.5, "ids": 0.5}
    assert found["vocabularies"] == {"words": {"old": 4, "new": 5, "added": 2, "removed": 1, "moved": 1}}
    assert found["inputs"] == {"added": [], "removed": [], "changed": [str(night.folder / "in.csv")]}
    text = night.command("diff")[1]
    assert text.startswith(f"{old} -> {new}\n")
    assert "  train: 1 -> 2 (+100.0%)\n" in text


def test_diff_shows_where_the_spec_changed(night):
    def changes(**edits):
        night.define(**edits)
        night.build(force=True)
        return night.command("diff")[1].partition("\nrows:")[0].splitlines()[1:]

    [tokenize] = nightly.SPEC["steps"]
    night.build()
    assert changes() == ["spec: unchanged"]
    steps = [{"filter": "x >= 0"}, {"derive": {"a": "1", "b": "2"}}, tokenize]
    assert changes(steps=steps, seed=3) == [
        "spec:",
        "  seed: added 3",
        '  steps[0]: added {"filter": "x >= 0"}',
        '  steps[1]: added {"derive": {"a": "1", "b": "2"}}',
    ]
    assert changes(steps=[{"derive": {"b": "5", "a": "1"}}, tokenize], seed=3) == [
        "spec:",
        '  steps[0].derive.b: "2" -> "5"',
        '  order of steps[0].derive: ["a", "b"] -> ["b", "a"]',
        '  steps[0]: removed {"filter": "x >= 0"}',
    ]
    assert json.loads(night.command("diff", "--json")[1])["spec"][::2] == [
        {"key": "steps[0].derive.b", "old": "2", "new": "5"},
        {"key": "steps[0]", "old": {"filter": "x >= 0"}},
    ]
    os.remove(f"{night.out}/{night.current}/spec.yaml")
    assert "spec:\n  cannot be compared" in night.command("diff")[1]
    assert json.loads(night.command("diff", "--json")[1])["spec"] is None


def test_diff_shows_no_secret_that_an_earlier_release_stored(night):
    first = night.build()
    night.build(force=True)
    url = "https://me:SECRET@host.invalid/a.csv?token=SECRET"
    Path(first.path, "spec.yaml").write_text(json.dumps({"source": {"path": url}}))
    manifest = json.loads((path := Path(first.path, "manifest.json")).read_text())
    manifest["inputs"][0]["path"] = url
    path.write_text(json.dumps(manifest))
    for flags in ((), ("--json",)):
        _, out, _ = night.command("diff", *flags)
        assert "https://host.invalid/a.csv" in out and "SECRET" not in out


def test_prune_removes_only_what_the_product_wrote(night):
    first, second, third = three(night, output={"index": True})
    mine = [
        "README",
        f"{first}/notes.txt",
        f"{first}/vocabularies/mine.txt",
        "20200101-000000-000000-0000/mine",
        "old/x",
    ]
    for name in mine:
        night.write(f"out/{name}", "mine")
    before = storage.walk(night.out)
    assert f"Would remove {second}" in night.command("prune", "--keep", "1", "--dry-run")[1]
    assert storage.walk(night.out) == before
    assert night.command("prune", "--keep", "2")[1].startswith(f"Removed {first}: recordmill did not write notes.txt")
    night.command("prune", "--keep=0")
    left = [file.path[len(night.out) + 1 :] for file in storage.walk(night.out)]
    assert {name for name in left if not name.startswith(third)} == {*mine, "CURRENT"}
    assert night.build().status == "unchanged"


def test_prune_spares_a_build_while_its_lease_is_renewed(tmp_path, monkeypatch):
    dataset, now = str(tmp_path), time.time()
    folder = Destination.new(dataset).folder
    leases.take(folder, leases.RENEWED_TERM)
    storage.write_bytes(f"{folder}/n-train.tfrecord-00000-of-00001", b"")

    def removed_at(terms):
        monkeypatch.setattr(time, "time", lambda: now + terms * leases.RENEWED_TERM)
        return [each.removed for each in history.prune(dataset, 0)]

    assert removed_at(0.9) == [False]
    leases.renew(folder)
    assert removed_at(1.8) == [False]
    assert removed_at(2) == [True]
    assert os.listdir(dataset) == []


def test_a_revoked_lease_cannot_be_renewed(tmp_path):
    folder = Destination.new(str(tmp_path)).folder
    leases.take(folder, leases.DETACHED_TERM)
    assert not leases.revoke(folder)
    assert leases.revoke(folder, even_if_running=True)
    with pytest.raises(RecordmillError, match="given up as abandoned"):
        leases.renew(folder)


@pytest.mark.parametrize("command", [["versions"], ["diff"], ["rollback"], ["prune", "--keep=1"]])
def test_a_folder_that_is_no_dataset(night, command):
    assert night.command(*command) == (1, "", f"error: {night.out} is not a dataset's folder: it has no versions\n")
    assert not os.path.exists(night.out)
