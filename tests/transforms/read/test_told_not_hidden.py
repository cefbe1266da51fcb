"""What a reader skips, or finds to differ between files, is said."""

import pickle
import zipfile

import pytest
import zstandard

from recordmill.schemas import InputError
from recordmill.transforms.storage.streams import open_input
from support.direct import convert
from support.tfrecords import framed, record

AS_TEXT = {"steps": [{"derive": {"t": "v::VARCHAR"}}], "features": {"t": {"type": "string", "optional": True}}}


@pytest.mark.parametrize("line", ["stray,", ",stray", "#tag,stray", "Hello, stray"])
def test_a_title_that_could_be_a_row_is_quoted(mill, line):
    mill.write("a.csv", f"{line}\nname,city\nAda,London\nBo,\n")
    spec = {"source": {"format": "csv", "path": "a.csv"}, "features": {"name": "string", "city": "string"}}
    [warning] = convert(mill, spec).warnings
    assert f"line 1 was skipped as a title, though it could be a row of data: {line!r}; `skip_rows: 1`" in warning
    spec["source"]["skip_rows"] = 1
    assert convert(mill, spec).warnings == []


@pytest.mark.parametrize("padding", [0, 600_000])
@pytest.mark.parametrize(
    ("first", "second", "said"),
    [(1, 1.5, "float64 in some of the input and integers"), (1, "1", "integers in some of the input and string")],
)
def test_pickles_that_differ_in_type_are_warned_of(mill, first, second, said, padding):
    for name, value in (("a", first), ("b", None), ("c", second)):
        mill.write(f"{name}.pkl", pickle.dumps([{"v": value, "unused": value, "padding": "x" * padding}]))
    source = {"format": "pickle", "path": "*.pkl"}
    [warning] = convert(mill, {"source": source, **AS_TEXT}).warnings
    assert warning.startswith(f"v holds {said}")
    assert convert(mill, {"source": source | {"types": {"v": "float64"}}, **AS_TEXT}).warnings == []
    assert convert(mill, {"source": source | {"path": "[ab].pkl"}, **AS_TEXT}).warnings == []


def test_tfrecords_that_differ_in_a_late_feature_are_warned_of(mill):
    for number, found in enumerate([{"k": [1]}] * 16 + [{"v": [1]}, {"v": [1.5]}]):
        mill.write(f"{number:02}.tfrecord", framed(record(found)))
    built = mill.build({"source": {"format": "tfrecord", "path": "*.tfrecord"}, **AS_TEXT})
    assert "v holds float32 in some of the input and integers" in (built.folder / "manifest.json").read_text()


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_later_zstd_frame_may_have_the_long_window(mill, size):
    first, second = bytes(range(251)) * (size // 251 + 1), b"second" * 1000
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    long = packer.compress(second) + packer.flush()
    assert zstandard.get_frame_parameters(long).window_size == 1 << 28
    path = mill.write("a.zst", zstandard.compress(first) + long + zstandard.compress(b"third"))
    with open_input(str(path)) as stream:
        assert stream.read(7) + stream.read() == first + second + b"third"
    path.write_bytes(zstandard.compress(first) + long[:-3])
    with pytest.raises(InputError, match="truncated or damaged"), open_input(str(path)) as stream:
        stream.read()


def test_wildcards_in_a_members_path_point_to_members(mill):
    with zipfile.ZipFile(mill.folder / "a.zip", "w") as archive:
        archive.writestr("d/a.csv", "x\n1\n")
    with pytest.raises(InputError, match=r'write `path: "a.zip"` and `members: "d/\*.csv"`'):
        convert(mill, {"source": {"format": "csv", "path": "a.zip!/d/*.csv"}, "features": {"x": "int64"}})
