"""Any sound file as mono float32 samples in [-1, 1]."""

import io
import re

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from recordmill.transforms.media.unusable import Unusable, check_size

_SHORT_DATA = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
"""How libsndfile logs that the samples end before the header says. It reads what there is without an error."""
_UNKNOWN_SIZE = 0x7FFF0000
"""Programs that write to a pipe state at least this size."""
_UNKNOWN_FRAMES = 2**63 - 1


def to_samples(content: bytes, sample_rate: int | None, limit: int) -> tuple[NDArray[np.float32], int]:
    """The samples, with the channels averaged, and their rate."""
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            rate = sample_rate or sound.samplerate
            if sound.frames == _UNKNOWN_FRAMES:
                raise Unusable("does not state its length; it may be cut short")
            check_size(4 * sound.frames * max(sound.channels, rate / sound.samplerate), limit, "has samples that take")
            channels = sound.read(sound.frames, dtype="float32", always_2d=True)
            if _cut_short(sound, len(channels), content):
                raise Unusable(f"is cut short after {len(channels):,} samples")
    except soundfile.LibsndfileError as error:
        raise Unusable(f"is not usable audio: {error.error_string}") from None
    samples = channels.mean(axis=1, dtype=np.float64).astype(np.float32)
    if not np.isfinite(samples).all():
        raise Unusable("has samples that are not finite numbers")
    if rate != sound.samplerate:
        samples = soxr.resample(samples, sound.samplerate, rate)
    return samples.clip(-1, 1), rate


def _cut_short(sound: soundfile.SoundFile, frames: int, content: bytes) -> bool:
    sizes = _SHORT_DATA.search(sound.extra_info)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        return True
    if sound.format == "OGG":
        return "end-of-stream" in sound.extra_info.lower() or "junk after the last page" in sound.extra_info.lower()
    return frames < sound.frames and (sound.format != "MP3" or _states_length(content))


def _states_length(mp3: bytes) -> bool:
    """Whether the first frame, after any ID3 tag, is a Xing header. Without one, the length is an estimate."""
    start = 10 + sum(byte << 7 * at for at, byte in enumerate(mp3[9:5:-1])) if mp3.startswith(b"ID3") else 0
    return re.search(b"Xing|Info", mp3[start : start + 44]) is not None
