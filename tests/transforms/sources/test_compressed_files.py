"""Edge cases of compressed input files."""

import pytest
import zstandard

from recordmill.schemas import InputError
from recordmill.transforms.storage.streams import open_input
from support.direct import convert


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


def test_an_xz_file_of_zeros_is_damaged(mill):
    mill.write("in.txt.xz", bytes(4096))
    with pytest.raises(InputError, match="truncated or damaged"):
        convert(mill, {"source": {"format": "lines", "path": "in.txt.xz"}, "features": {"text": "string"}})
