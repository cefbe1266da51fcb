"""A build is skipped, and a partition is reused, only if nothing that it would read has changed."""

import os
import re
import shutil
from pathlib import Path

import pytest

from recordmill.loaders import open_dataset
from support import nightly
from support.nightly import PLAIN

night = nightly.night

OUTPUTS = pytest.mark.parametrize("output", [{}, {"incremental": "file"}], ids=["whole", "parts"])


def values(night, name="x"):
    night.build()
    return open_dataset(night.out).to_pandas()[name].tolist()


@OUTPUTS
def test_a_replaced_file_with_the_same_size_and_time(night, output):
    night.define(**PLAIN, output=output)
    night.feed("a", xs=[0])
    night.build()
    old, new = night.folder / "in.csv", night.folder / "new"
    new.write_text(old.read_text().replace("0", "1"))
    shutil.copystat(old, new)
    os.replace(new, old)
    assert (values(night), night.build().status) == ([1], "unchanged")


@pytest.mark.parametrize(
    ("line", "name", "output"),
    [
        ("X = int(Path(__file__).with_name('x.txt').read_text()[4:])", "x.txt", {}),
        ("X = int(Path(__file__).with_name('x.txt').read_text()[4:])", "x.txt", {"incremental": "file"}),
        ("X = int(pa.OSFile('x.txt').read()[4:])", "x.txt", {}),
        ("def load():\n    return pa.OSFile('x.txt')\nX = int(load().read()[4:])", "x.txt", {}),
        ("X = int(pa.OSFile(f'{Path(__file__).parent}/x.txt').read()[4:])", "x.txt", {}),
        ("X = int(pa.OSFile(str(Path(__file__).parent / 'tables' / 'x.txt')).read()[4:])", "tables/x.txt", {}),
        ("from rebuilt_helper import X", "rebuilt_helper.py", {}),
    ],
)
def test_a_file_that_a_python_step_reads_as_it_loads(night, monkeypatch, line, name, output):
    monkeypatch.chdir(night.folder)
    night.write(name, "X = 1")
    monkeypatch.syspath_prepend(night.folder)
    function = "def run(batch):\n    return batch.append_column('y', pa.array([X] * len(batch)))\n"
    night.write("step.py", f"import pyarrow as pa\nfrom pathlib import Path\n{line}\n{function}")
    night.define(vocabularies={}, steps=[{"python": "step.py:run"}], features={"y": "int64"}, output=output)
    assert (values(night, "y"), night.build().status) == ([1], "unchanged")
    night.write(name, "X = 2")
    assert values(night, "y") == [2]


@OUTPUTS
@pytest.mark.parametrize("name", ["a.bin", "../elsewhere/a.bin", ".hidden/a.bin"])
def test_a_loaded_file_wherever_it_lies(night, output, name):
    night.write("media/other.bin", "")
    load = {"from": "text", "to": "text", "root": "media", "confine": False}
    night.define(**PLAIN | {"steps": [{"load": load}]}, output=output)
    night.feed(name)
    for content in ("old", "new"):
        night.write(os.path.normpath(f"media/{name}"), content)
        assert values(night, "text") == [content]
    if name == "a.bin":
        assert night.build().status == "unchanged"


def test_a_shard_that_was_overwritten_is_made_again(night):
    night.define(**PLAIN, output={"incremental": "file"})
    [shard] = Path(night.build().path).glob("*.tfrecord-*")
    shard.write_bytes(shard.read_bytes().replace(b"a b", b"a c"))
    os.utime(shard, (shard.stat().st_mtime + 1,) * 2)
    assert values(night, "text") == ["a b"]


def test_one_changed_digit_in_the_index_of_partitions(night):
    night.define(**PLAIN, source={"format": "csv", "path": "*.csv"}, output={"incremental": "file"})
    index = Path(night.build().path, "parts/index.json")
    index.write_text(re.sub('(?<="crc32c":").', lambda digit: "01"[digit[0] == "0"], index.read_text()))
    night.write("more.csv", "x,text\n1,c\n")
    assert (values(night), night.command("verify")[0]) == ([0, 1], 0)
