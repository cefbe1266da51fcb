"""A small dataset for tests of repeated builds, with commands that run in the test's own process."""

import json
import os
import sys

import pytest

from recordmill.pipeline import build
from recordmill.pipeline.cli import main
from recordmill.transforms.dataset import versions
from recordmill.transforms.storage import storage

SPEC = {
    "name": "n",
    "source": {"format": "csv", "path": "in.csv"},
    "vocabularies": {"words": {"tokenizer": "whitespace", "stable": True}},
    "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
    "features": {"x": "int64", "ids": {"type": "int64", "shape": [-1]}},
}
PLAIN = {"vocabularies": {}, "steps": [], "features": {"x": "int64", "text": "string"}}


class Nightly:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.out, self.spec = folder, str(folder / "out"), folder / "spec.yaml"
        self._monkeypatch, self._capsys, self._time = monkeypatch, capsys, 10**9
        self.define()
        self.feed("a b")

    def define(self, **changes):
        self.spec.write_text(json.dumps(SPEC | changes))

    def write(self, name, text):
        """Write a file with a later modification time than the last one, however coarse the disk's clock."""
        self._time += 1
        storage.write_bytes(str(self.folder / name), text.encode())
        os.utime(self.folder / name, (self._time, self._time))

    def feed(self, *texts, xs=None):
        rows = zip(xs or range(len(texts)), texts, strict=True)
        self.write("in.csv", "x,text\n" + "".join(f"{x},{text}\n" for x, text in rows))

    def build(self, **options):
        return build(self.spec, self.out, workers=1, **options)

    @property
    def current(self):
        return versions.current_version(self.out)

    def tokens(self):
        return storage.read_bytes(f"{self.out}/{self.current}/vocabularies/words.txt").decode().split()[2:]

    def command(self, name, *arguments):
        """Run a command on this dataset, and return its exit status, standard output and standard error."""
        subject = [str(self.spec), "--workers=1", "--output", self.out] if name == "build" else [self.out]
        self._monkeypatch.setattr(sys, "argv", ["recordmill", name, *subject, *arguments])
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *self._capsys.readouterr()


@pytest.fixture
def night(tmp_path, monkeypatch, capsys):
    return Nightly(tmp_path, monkeypatch, capsys)
