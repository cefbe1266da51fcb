"""The members of tar and zip archives, and compressed files."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from recordmill.pipeline import build
from recordmill.schemas import InputError
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.archives import archive, members, tars
from recordmill.transforms.storage.streams import open_input
from support import emulators
from support.builds import Built
from support.direct import convert
from support.sources import read_source

gcs, s3 = emulators.gcs, emulators.s3
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def long_zstd(content):
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    stream = packer.compressobj()
    return stream.compress(content) + stream.flush()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": long_zstd}


def tar_of(files, links=()):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            tar.addfile(entry)
    return packed.getvalue()


def packed_as(suffix, files):
    if suffix != "zip":
        return PACKERS.get(suffix.rpartition(".")[2], bytes)(tar_of(files))
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return packed.getvalue()


def file_of(kind, numbers):
    rows, file = [{"x": x} for x in numbers], io.BytesIO()
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=40)
    elif kind == "npz":
        np.savez(file, x=np.array(numbers))
    others = {
        "csv": "".join(f"{x}\n" for x in ["x", *numbers]).encode(),
        "jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "json": json.dumps(rows).encode(),
        "pickle": pickle.dumps(rows),
    }
    return others.get(kind, file.getvalue())


def lines_in(path, inside="**/*"):
    return read_source(path, format="lines", members=inside)["text"]


@pytest.fixture
def scans(monkeypatch):
    """The tars that have been read through, once for each time."""
    paths, scan = [], tars.TarArchive._scan
    monkeypatch.setattr(tars.TarArchive, "_scan", lambda tar, *rest: (paths.append(tar.file.path), scan(tar, *rest)))
    return paths


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz", "tar.zst"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "json", "pickle", "parquet", "npz"])
def test_members_are_read_as_files_in_sorted_order(mill, tiny_pieces, kind, suffix):
    files = {
        "./d/k=2/b.data": file_of(kind, range(300, 600)),
        "d/k=1/a.data": file_of(kind, range(300)),
        "d/k=3/c.data.xz": lzma.compress(file_of(kind, [600])),
        **dict.fromkeys(["README", "d/k=1/._a.data", "d/_SUCCESS"], b"\0no data"),
    }
    path = mill.write(f"all.{suffix}", packed_as(suffix, files))
    read = read_source(path, ["x", "k", "_path"], whole=True, format=kind, members="d/**", types={"x": "int64"})
    assert read["x"] == list(range(601))
    assert (read["k"][-2:], read["_path"][0]) == (["2", "3"], "k=1/a.data")
    assert [each.name for each in mill.folder.iterdir()] == [path.name]


def test_tfrecords_in_an_archive(mill):
    mill.write("a.csv", file_of("csv", range(5)))
    shard = mill.build({"source": {"format": "csv", "path": "a.csv"}, "features": {"x": "int64"}}).shards()[0]
    for suffix in ("zip", "tar.bz2"):
        path = mill.write(f"all.{suffix}", packed_as(suffix, {"a": shard.read_bytes()}))
        assert read_source(path, ["x"], format="tfrecord", members="*")["x"] == list(range(5))


def test_aligned_members(mill):
    path = mill.write("a.tgz", packed_as("tar.gz", {"c/train.en": b"one\ntwo\n", "c/train.de": b"eins\nzwei\n"}))
    read = read_source(path, format="lines", members="c/train.{column}", columns=["en", "de"])
    assert read.rows == [{"en": "one", "de": "eins"}, {"en": "two", "de": "zwei"}]


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz"])
@pytest.mark.parametrize("store", ["gcs", "s3", "tmp_path"])
def test_a_build_loads_members_and_streams_a_tar_once(request, tmp_path, scans, suffix, store):
    folder, draw = str(request.getfixturevalue(store)), random.Random(1)
    files = {f"{draw.choice(['cat', 'dög'])}/{index}.bin": draw.randbytes(index) for index in range(40)}
    storage.write_bytes(f"{folder}/all.{suffix}", packed_as(suffix, files))
    spec = {
        "name": "test",
        "source": {"format": "files", "path": f"{folder}/all.{suffix}", "members": "*/*.bin"},
        "vocabularies": {"labels": {}},
        "steps": [
            {"load": {"from": "path", "to": "content", "as": "bytes"}},
            {"lookup": {"from": "folder", "to": "label", "vocabulary": "labels"}},
        ],
        "features": {"content": "bytes", "_path": "string", "label": "int64"},
    }
    build(spec, tmp_path / "out", workers=2)
    records = Built(tmp_path / "out").records()
    assert [(each["_path"][0].decode(), each["content"][0]) for each in records] == sorted(files.items())
    assert len(scans) == (suffix != "zip")


def test_many_tars_are_each_streamed_once_per_pass(mill, tiny_pieces, scans):
    count = 2 * members.KEPT_OPEN
    for index in range(count):
        mill.write(f"{index:02}.tar.gz", packed_as("tar.gz", {f"{n}.txt": b"word\n" * 200 for n in range(5)}))
    built = mill.build(
        {"source": {"format": "lines", "path": "*.tar.gz", "members": "*"}, "features": {"_path": "string"}}, workers=2
    )
    assert built.column("_path")[::1000] == [[f"{index:02}.tar.gz!/0.txt".encode()] for index in range(count)]
    assert max(map(scans.count, scans)) <= 3  # To list it, to look at the first rows, and to read it.


def test_a_member_can_be_read_by_its_path_alone_and_a_changed_archive_is_read_anew(mill):
    for content in (b"old", b"newer"):
        path = mill.write("a.tar.gz", packed_as("tar.gz", {"a": b"1\n", "b": content}))
        assert lines_in(path, "a") == ["1"]
        assert storage.read_bytes(f"{path}!/b") == content
    assert storage.info(f"{path}!/c") is storage.info(f"{mill.folder}/none.zip!/c") is None


def test_names_that_lead_outside_are_only_names(mill):
    path = mill.write("in/a.tar.gz", packed_as("tar.gz", {"../up.txt": b"up\n", f"{mill.folder}/abs.txt": b"abs\n"}))
    assert (lines_in(path, "../*"), lines_in(path)) == (["up"], ["up", "abs"])
    assert [each.name for each in mill.folder.rglob("*")] == ["in", "a.tar.gz"]


def test_links_lead_to_members_and_never_to_the_disk(mill):
    outside = mill.write("outside.txt", "not in the archive\n")
    links = [
        ("d/hard", tarfile.LNKTYPE, "a"),
        ("d/soft", tarfile.SYMTYPE, "../a"),
        ("e", tarfile.SYMTYPE, str(outside)),
    ]
    path = mill.write("a.tgz", gzip.compress(tar_of({"a": b"1\n"}, links)))
    assert lines_in(path, "d/*") == ["1", "1"]
    with pytest.raises(InputError, match=r"a\.tgz!/e is a link to .*not a file of the archive"):
        lines_in(path)


TWO = {"a": b"1\n" * 400, "b": b"2\n"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar", tar_of(TWO)[:1536], "truncated or damaged"),
        ("a.tar", tar_of(TWO)[:1700], "truncated or damaged"),
        ("a.tar", tar_of(TWO)[:900], "truncated or damaged"),
        ("a.tar", tar_of(TWO)[:1536] + b"?" + tar_of(TWO)[1537:], "truncated or damaged"),
        ("a.tar", tar_of(TWO) + tar_of({"c": b"3"}), "joined with `cat`"),
        ("a.tar", tar_of([("a", b"1"), ("./a", b"2")]), "a.tar!/a is in the archive twice"),
        ("a.tar", b"", "not a tar or zip"),
        ("a.tgz", packed_as("tar.gz", TWO)[:-5], "truncated or damaged"),
        ("a.tgz", gzip.compress(b"plain text\n"), "not a tar or zip"),
        ("a.zip", packed_as("zip", TWO)[:-30], "truncated or damaged"),
        ("a.zip", packed_as("zip", {"in.zip": packed_as("zip", TWO)}), "one inside another"),
        ("a.zip", packed_as("zip", {".hidden": b"1"}), r"no member of .* holds \.hidden"),
        ("a.zip", POINTER, "a Git LFS pointer"),
        ("a.txt", b"1\n", "`members` is for archives"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_stops_with_its_cause(mill, name, content, message):
    with pytest.raises(InputError, match=message):
        lines_in(mill.write(name, content))


@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.xz"])
def test_a_changed_byte_gives_the_same_lines_or_a_message(mill, suffix):
    packed = packed_as(suffix, {"a": b"1\n" * 400})
    for at in range(0, len(packed), 2):
        path = mill.write(f"{at}.{suffix}", packed[:at] + bytes([packed[at] ^ 0x41]) + packed[at + 1 :])
        try:
            assert lines_in(path) == ["1"] * 400
        except InputError as error:
            assert path.name in str(error)


def test_an_archive_is_read_by_what_it_holds(mill):
    assert lines_in(mill.write("a.tar.gz", tar_of(TWO)), "b") == ["2"]
    assert lines_in(mill.write("a.tar", packed_as("tar.gz", TWO)), "b") == ["2"]


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_the_limits(mill, monkeypatch, suffix):
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="over the limit of 500 times its size"):
        lines_in(mill.write(f"a.{suffix}", packed_as(suffix, {"a": bytes(4 << 20)})))
    monkeypatch.setattr(archive, "MAX_MEMBERS", 1)
    with pytest.raises(InputError, match="more members than the limit of 1"):
        lines_in(mill.write(f"b.{suffix}", packed_as(suffix, TWO)))


@pytest.mark.parametrize(
    ("name", "suffix"), [("a.tar.gz", "tar.gz"), ("a.zip", "zip"), ("a.gz", "tar.gz"), ("download", "tar")]
)
def test_an_archive_without_members_is_not_read_as_text(mill, name, suffix):
    with pytest.raises(InputError, match=f"{name} is a.* archive; .*`members`"):
        read_source(mill.write(name, packed_as(suffix, TWO)), format="lines")


@pytest.mark.parametrize("name", ["a", "a.gz"])
@pytest.mark.parametrize("kind", ["csv", "lines", "jsonl", "json", "pickle", "parquet", "npz", "fasta", "tfrecord"])
def test_a_git_lfs_pointer_is_named(mill, kind, name):
    mill.write(name, POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer"):
        convert(mill, {"source": {"format": kind, "path": name}, "features": {"text": "string"}})


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_frames_are_all_read_and_a_cut_is_noticed(mill, suffix):
    first, second = random.Random(2).randbytes(50_000), b"ab" * 100_000
    packed = PACKERS[suffix](first) + PACKERS[suffix](second)
    with open_input(str(mill.write(f"a.{suffix}", packed))) as stream:
        assert stream.read() == first + second
    for cut in (3, 20, 30_000):
        path = str(mill.write(f"a.{suffix}", packed[:-cut]))
        with pytest.raises(InputError, match="data is truncated or damaged"), open_input(path) as stream:
            stream.read()
    with pytest.raises(InputError, match=f"give it the suffix .{suffix}"):
        read_source(mill.write("a.txt", packed), format="lines")
