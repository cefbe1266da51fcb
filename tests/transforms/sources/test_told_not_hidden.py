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


@pytest.mark.parametrize("padding", [0, 600_000])
def test_pickles_of_unrelated_types_are_refused(mill, padding):
    for name, value in (("a", 1), ("b", None), ("c", 1.5), ("d", "1")):
        mill.write(f"{name}.pkl", pickle.dumps([{"v": value, "unused": value, "padding": "x" * padding}]))
    source = {"format": "pickle", "path": "*.pkl"}
    with pytest.raises(InputError, match=r"v holds numbers in some of the input and text elsewhere.*`types: \{v:"):
        convert(mill, {"source": source, **AS_TEXT})
    declared = convert(mill, {"source": source | {"types": {"v": "float64"}}, **AS_TEXT})
    assert declared.values("t") == ["1.0", None, "1.5", "1.0"]
    assert convert(mill, {"source": source | {"path": "[abc].pkl"}, **AS_TEXT}).values("t") == ["1", None, "1.5"]


def test_tfrecords_that_differ_in_a_late_feature_are_refused(mill):
    for number, found in enumerate([{"k": [1]}] * 16 + [{"v": [1]}, {"v": [b"1"]}]):
        mill.write(f"{number:02}.tfrecord", framed(record(found)))
    with pytest.raises(InputError, match="v holds numbers in some of the input and text elsewhere"):
        mill.build({"source": {"format": "tfrecord", "path": "*.tfrecord"}, **AS_TEXT}, "out")
    assert not (mill.folder / "out/CURRENT").exists()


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
