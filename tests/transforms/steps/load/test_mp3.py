"""An MP3 is decoded to its real end, or rejected."""

import io

import numpy as np
import pytest
import soundfile

from recordmill.transforms.media.audio import to_samples
from recordmill.transforms.media.errors import UnusableFile

LIMIT = 1 << 28
ID3V2, ID3V1 = b"ID3\x03\0\0\0\0\1\0" + b"\xff\xfb\x90\0" * 32, b"TAG" + b"\xff" * 125


def encoded(rate=16000, channels=1, seconds=3, kind="MP3"):
    """Return noise that fades to a tone, so that the first frames are the largest."""
    time = np.arange(rate * seconds) / rate
    samples = 0.3 * np.sin(time * 2000) + np.random.default_rng(0).uniform(-0.4, 0.4, len(time)) * (time < 0.3)
    soundfile.write(output := io.BytesIO(), np.tile(samples[:, None], channels), rate, format=kind)
    return output.getvalue()


def without_xing(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME") + 36) :]


def decoded(content):
    return to_samples(content, None, LIMIT)[0]


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (22050, 2), (44100, 1), (48000, 2)])
def test_a_file_without_its_xing_frame_has_all_its_samples(rate, channels):
    whole = encoded(rate, channels)
    expected = soundfile.read(io.BytesIO(whole), dtype="float32", always_2d=True)[0].mean(axis=1)
    np.testing.assert_allclose(decoded(whole), expected, atol=1e-6)
    found = decoded(ID3V2 + without_xing(whole) + ID3V1)
    assert len(found) < len(expected) + 3 * 1152
    np.testing.assert_allclose(found[576 : 576 + len(expected)], expected, atol=1e-5)  # After the encoder's delay.


@pytest.mark.parametrize("between", [b"", ID3V1 + ID3V2, bytes(100)])
def test_joined_files_are_decoded_one_after_the_other(between):
    first, second = encoded(), encoded(channels=2, seconds=1)
    assert np.array_equal(decoded(first + between + second), np.concatenate([decoded(first), decoded(second)]))
    for start in (first, without_xing(first)):
        assert 96000 <= len(decoded(start + between + without_xing(first))) < 100000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded() + encoded(44100), "changes from 16000 Hz to 44100 Hz"),
        (encoded()[:3000] + encoded(), "is cut short|is damaged"),
        (without_xing(encoded())[:3000] + b"x" * 500 + without_xing(encoded())[3000:], "is damaged at byte"),
        (encoded()[:3000] + b"x" * 500 + encoded()[3000:], "is cut short"),
        (encoded(kind="FLAC") * 2, "several FLAC files"),
        (encoded(kind="OGG") + encoded(kind="OGG", seconds=1), "is cut short"),
    ],
    ids=["rates", "cut", "junk", "junk after xing", "flac", "ogg"],
)
def test_what_cannot_be_decoded_to_its_end_is_refused(content, message):
    with pytest.raises(UnusableFile, match=message):
        decoded(content)


def test_a_build_stores_the_whole_sound(mill):
    mill.write("a.mp3", without_xing(encoded()))
    steps = [{"load": {"from": "path", "to": "audio", "as": "audio"}}, {"derive": {"n": "len(audio)"}}]
    built = mill.build({"source": {"format": "files", "path": "*.mp3"}, "steps": steps, "features": {"n": "int64"}})
    assert 48000 <= built.column("n")[0][0] < 50000
