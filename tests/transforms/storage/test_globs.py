"""What a source's wildcards match, skip and refuse."""

import glob
import os
import random

import pytest

from recordmill.schemas import InputError, SpecError
from recordmill.transforms.storage import globs, storage
from support import emulators
from support.direct import convert

gcs = emulators.gcs


def lines(mill, path):
    return convert(mill, {"source": {"format": "lines", "path": path}, "features": {"text": "string"}})


def test_globs_match_as_pythons_do_on_a_disk_a_store_and_a_list(tmp_path, gcs):
    draw = random.Random(3)
    folders, names = ["a", "ab", "b", ".h"], ["x.csv", "y.txt", ".z.csv", "_train.csv"]
    paths = sorted({"/".join([*draw.choices(folders, k=draw.randrange(4)), draw.choice(names)]) for _ in range(40)})
    for path in paths:
        for root in (tmp_path, gcs):
            storage.write_bytes(f"{root}/{path}", b"1")
    for _ in range(60):
        parts = draw.choices(["*", "**", "a", "a*", "?", "[!a]", ".*"], k=draw.randrange(4))
        pattern = "/".join([*parts, draw.choice(["*", "**", "*.csv", "x.csv", ".*"])])
        found = glob.glob(pattern, root_dir=tmp_path, recursive=True)
        expected = sorted({path for path in found if (tmp_path / path).is_file()})
        assert list(filter(globs.matcher(pattern), paths)) == expected, pattern
        for root in (str(tmp_path), gcs):
            assert [file.path[len(root) + 1 :] for file in storage.match(root, pattern)] == expected, pattern


def test_markers_are_skipped_by_their_exact_names(mill):
    skipped = ["_SUCCESS", "_metadata", "_common_metadata", "_committed_123", "_temporary/0/part-1", "d_$folder$"]
    for name in [*skipped, "_SUCCESS.txt", "_train.csv", "part-0"]:
        mill.write(f"t/{name}", name)
    assert lines(mill, "t/**").values("text") == ["_SUCCESS.txt", "_train.csv", "part-0"]
    assert lines(mill, "t/_metadata").values("text") == ["_metadata"]


@pytest.mark.parametrize(
    ("link", "target", "pattern"),
    [
        ("d/b.txt", "../unmounted/b.txt", "d/*.txt"),
        ("d/b.txt", "../unmounted/b.txt", "d/b.txt"),
        ("d/b.txt", "b.txt", "d/*.txt"),
        ("e", "unmounted", "*/a.txt"),
        ("d/e", "unmounted", "**/*.txt"),
    ],
)
def test_a_broken_link_stops_the_build(mill, link, target, pattern):
    mill.write("d/a.txt", "1")
    os.symlink(target, mill.folder / link)
    with pytest.raises(InputError, match=f"{link} is a broken link to {target}"):
        lines(mill, pattern)


def test_a_broken_link_that_could_not_match_is_ignored(mill):
    mill.write("d/a.txt", "1")
    os.symlink("gone", mill.folder / "d/latest.log")
    assert lines(mill, "**/*.txt").values("text") == ["1"]


def test_links_to_folders_are_followed_unless_they_lead_back(mill):
    for name in ("d/a", "far/b", "beside"):
        mill.write(f"{name}.txt", name)
    for link, target in {"d/self": ".", "d/up": "..", "d/far": "../far", "far/back": "../d"}.items():
        os.symlink(target, mill.folder / link)
    made = lines(mill, "d/**/*.txt")
    assert (made.values("text"), made.warnings) == (["d/a", "far/b"], [])


def test_a_file_that_is_reached_twice_is_read_once(mill):
    for name in ("a", "b"):
        os.utime(mill.write(f"v1/{name}.txt", name), (0, 0))
    os.symlink("v1", mill.folder / "latest")
    assert lines(mill, ["*/*.txt", "v1/a.txt"]).values("text") == ["a", "b"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_a_link_puts_in_two_splits_is_refused(mill, link):
    link(mill.write("train.txt", "a"), mill.folder / "test.txt")
    with pytest.raises(SpecError, match=r"train.txt and test.txt are links to one file.*splits train and test"):
        lines(mill, {"train": "train.txt", "test": "test.txt"})
    sources = {name: {"format": "lines", "path": {name: f"{name}.txt"}} for name in ("train", "test")}
    with pytest.raises(SpecError, match="one file"):
        convert(mill, {"sources": sources, "features": {"text": "string"}})
