"""What is flushed before `CURRENT` moves, and what a build makes of an empty one."""

import os
from pathlib import Path

import pytest

from recordmill.transforms.dataset import history, versions
from support import nightly
from support.builds import Built
from support.nightly import PLAIN

night = nightly.night


def test_everything_is_flushed_before_current_names_it(night, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(os.path.basename(new))))
    folder = Path(night.build().path)
    moment = events.index("CURRENT")
    needed = [folder.parent, folder, *folder.rglob("*"), folder.parent / "CURRENT"]
    assert [path for path in needed if path.stat().st_ino not in events[events.index("manifest.json") : moment]] == []
    assert folder.parent.stat().st_ino in events[moment:]


@pytest.mark.parametrize("content", [b"", b"\0" * 28])
def test_a_build_repairs_an_empty_current(night, content):
    night.define(**PLAIN, checks={"max_shrink": 0})
    night.feed("a", "b")
    whole, torn = night.build(), night.build(force=True)
    Built(night.out).shards()[0].write_bytes(b"")
    Path(night.out, "CURRENT").write_bytes(content)
    status, _, err = night.command("stats")
    assert (status, "CURRENT is empty" in err, "build again" in err) == (1, True, True)

    night.feed("a")
    status, _, err = night.command("build")
    assert (status, f"has been set to {whole.version}" in err, "max_shrink" in err) == (3, True, True)
    night.feed("a", "b", "c")
    assert night.build().version > torn.version


def test_an_empty_current_without_a_complete_version(night):
    night.define(**PLAIN)
    Path(night.build().path, "manifest.json").write_bytes(b"")
    Path(night.out, "CURRENT").write_bytes(b"")
    status, _, err = night.command("build")
    assert (status, "cannot be compared" in err) == (3, True)
    assert (night.command("build", "--set=checks.max_shrink=1")[0], len(Built(night.out).payloads())) == (0, 1)


def test_an_empty_current_does_not_undo_a_rollback(night):
    night.define(**PLAIN)
    names = [night.build(force=True).version for _ in range(3)]
    history.roll_back(night.out, names[0])
    Path(night.out, "CURRENT").write_bytes(b"")
    assert (night.command("build")[0], night.current) == (3, names[0])
    later = night.build(force=True).version
    Path(night.out, "CURRENT").write_bytes(b"")
    assert night.build().manifest.parent == later


def test_another_programs_current_is_left_alone(night):
    night.write("out/CURRENT", "MANIFEST-000001\n")
    assert night.command("build", "--force")[0] == 1
    assert os.listdir(night.out) == [versions.CURRENT]
    assert Path(night.out, "CURRENT").read_text() == "MANIFEST-000001\n"
