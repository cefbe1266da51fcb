"""Reading TFRecord files, against TensorFlow's writer and on damaged files."""

import gzip
import random
import struct

import numpy as np
import pytest

from recordmill.schemas.errors import InputError
from recordmill.transforms.records.decode.frames import read_frames
from support.builds import raw_records
from support.tfrecords import framed, masked_crc, write_records


def payloads_in(path, **options):
    return [frames.payloads.item(at) for frames in read_frames(str(path), **options) for at in range(len(frames))]


@pytest.mark.parametrize("block_bytes", [1, 50, 1 << 20])
@pytest.mark.parametrize(("name", "compression"), [("a", ""), ("a.gz", "GZIP"), ("a.tfrecord", "GZIP"), ("a", "ZLIB")])
def test_frames_are_those_that_tensorflow_wrote(tmp_path, name, compression, block_bytes):
    rng = random.Random(4)
    payloads = [rng.randbytes(rng.choice([0, 1, 7, 8, 9, 300])) for _ in range(60)]
    path = write_records(tmp_path / name, payloads, compression)
    assert payloads_in(path, block_bytes=block_bytes) == payloads
    offsets = np.concatenate([frames.offsets for frames in read_frames(str(path), block_bytes=block_bytes)])
    assert offsets.tolist() == np.cumsum([0] + [len(payload) + 16 for payload in payloads[:-1]]).tolist()


@pytest.mark.parametrize("window_bits", range(9, 16))
def test_zlib_with_any_window(tmp_path, window_bits):
    import tensorflow as tf

    options = tf.io.TFRecordOptions("ZLIB", window_bits=window_bits, compression_level=window_bits - 8)
    with tf.io.TFRecordWriter(str(tmp_path / "a"), options) as writer:
        writer.write(b"one" * 999)
    assert payloads_in(tmp_path / "a") == [b"one" * 999]


def test_a_length_that_spells_the_gzip_mark_is_no_gzip_file(tmp_path):
    payloads = [bytes(0x088B1F), bytes(40 << 20)]
    assert payloads_in(write_records(tmp_path / "a", payloads)) == payloads


def test_empty_files_and_concatenated_gzip_members(mill):
    assert payloads_in(mill.write("empty", b"")) == []
    assert payloads_in(mill.write("empty.gz", gzip.compress(b""))) == []
    assert payloads_in(mill.write("two.gz", gzip.compress(framed(b"a")) + gzip.compress(framed(b"b")))) == [b"a", b"b"]


def test_every_changed_byte_and_every_cut_names_its_record(mill):
    content = b"".join(framed(bytes([index]) * 4) for index in range(3))
    assert len(raw_records([mill.write("intact", content)])) == 3
    for at in range(len(content)):
        location = f"bad: record {at // 20 + 1}, byte offset {at // 20 * 20}: "
        with pytest.raises(InputError, match=f"{location}.*CRC"):
            payloads_in(mill.write("bad", content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]), block_bytes=32)
        if at % 20:
            with pytest.raises(InputError, match=f"{location}the file is truncated"):
                payloads_in(mill.write("bad", content[:at]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gz", gzip.compress(framed(b"abc") * 99, mtime=0)[:-3], "compressed data is truncated or damaged"),
        ("a", gzip.compress(framed(b"abc") * 99, mtime=0)[:30], "compressed data is truncated or damaged"),
        ("a", b"name,age\nAda,36\n", "is not a TFRecord file"),
    ],
)
def test_other_damage(mill, name, content, message):
    with pytest.raises(InputError, match=message):
        payloads_in(mill.write(name, content))


@pytest.mark.parametrize("size", [2**28 + 1, 2**62, 2**63, 2**64 - 1])
def test_a_huge_length_is_refused_at_once(mill, size):
    length = struct.pack("<Q", size)
    with pytest.raises(InputError, match=r"record 2, byte offset 17: .* over the limit of 256MiB; raise limits"):
        payloads_in(mill.write("a", framed(b"x") + length + masked_crc(length)))
