"""Decode an audio file to mono float32 samples in [-1, 1]."""

import io
import re

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from recordmill.schemas.reasons import Reason
from recordmill.transforms.media.errors import UnusableFile, check_size
from recordmill.transforms.media.mixing import mix
from recordmill.transforms.media.mp3 import Stream, split_streams

_SHORT_DATA = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
"""libsndfile's log line for samples that end earlier than the header says. It raises no error for that."""
_UNKNOWN_SIZE = 0x7FFF0000
"""Programs that write to a pipe put at least this size in the header."""
_UNKNOWN_FRAMES = 2**63 - 1
_TAGS = (b"LIST", b"ID3", b"id3 ", b"TAG", b"APETAGEX")
"""The first bytes of the metadata that programs append to a WAV file, not always as a valid chunk."""
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MAX_EMPTY_BYTES = 1024
"""An AIFF, AU, W64 or RF64 file without samples is shorter than this."""


def to_samples(content: bytes, sample_rate: int | None, limit: int) -> tuple[NDArray[np.float32], int]:
    """Return a file's samples, with the channels averaged, and their rate. Overshoot beyond [-1, 1] is clipped.

    Args:
        sample_rate: The rate to resample to, or None for the file's own.
        limit: The most bytes that the samples may take.
    """
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            rate = sample_rate or sound.samplerate
            if sound.subtype.startswith("MPEG") and (streams := split_streams(content)):
                samples = _read_streams(streams, sound.samplerate, rate, limit)
            else:
                samples = _read(sound, content, rate, limit)
    except soundfile.LibsndfileError as error:
        raise UnusableFile(f"is not usable audio: {error.error_string}") from None
    if rate != sound.samplerate:
        samples = soxr.resample(samples, sound.samplerate, rate)
    return samples.clip(-1, 1, out=samples), rate


def _read(sound: soundfile.SoundFile, content: bytes, rate: int, limit: int, before: int = 0) -> NDArray[np.float32]:
    """Return a sound's mono samples. `before` is the number of samples in the file's earlier streams."""
    if sound.frames == _UNKNOWN_FRAMES:
        raise UnusableFile("does not state its length; it may be cut short")
    size = 4 * (before + sound.frames) * max(sound.channels, rate / sound.samplerate)
    check_size(size, limit, "has samples that take")
    # libsndfile converts to floats in small pieces, and calls back into Python for each.
    channels = sound.read(sound.frames, dtype="int16" if sound.subtype == "PCM_16" else "float32", always_2d=True)
    if _is_truncated(sound, len(channels)):
        raise UnusableFile(f"is cut short after {before + len(channels):,} samples")
    _check_stated_size(sound, content)
    samples = mix(channels)
    if channels.dtype == np.float32 and not np.isfinite(samples).all():
        raise UnusableFile("has samples that are not finite numbers")
    if sound.subtype in ("FLOAT", "DOUBLE") and (peak := np.abs(channels).max(initial=0)) > 1:
        raise UnusableFile(
            f"has float samples as large as {peak:g}, outside [-1, 1]; scale them first", Reason.OUT_OF_RANGE
        )
    return samples


def _read_streams(streams: list[Stream], own_rate: int, rate: int, limit: int) -> NDArray[np.float32]:
    decoded, count = [], 0
    for stream in streams:
        with soundfile.SoundFile(io.BytesIO(content := stream.as_file())) as sound:
            if sound.samplerate != own_rate:
                raise UnusableFile(f"changes from {own_rate} Hz to {sound.samplerate} Hz after {count:,} samples")
            decoded.append(_read(sound, content, rate, limit, count))
        count += len(decoded[-1])
        if len(decoded[-1]) < (sound.frames if stream.states_length else stream.min_samples):
            raise UnusableFile(f"is cut short after {count:,} samples")
    return np.concatenate(decoded)


def _check_stated_size(sound: soundfile.SoundFile, content: bytes) -> None:
    """Refuse a file with an outdated header, of which libsndfile would read only the stated length."""
    advice = "the program that wrote it did not finish it"
    if content.startswith(b"RIFF") and (chunk := _data_chunk(content)):
        start, size = chunk
        is_read_to_end = sound.frames and not size  # libsndfile reads some such files to their end.
        if not is_read_to_end and _are_samples(content[start + size :], size):
            raise UnusableFile(f"states {size:,} bytes of samples, but {len(content) - start:,} follow; {advice}")
    elif sound.format == "FLAC" and len(_FLAC_START.findall(content)) > 1:
        raise UnusableFile("is several FLAC files joined together")
    elif not sound.frames and sound.format in ("AIFF", "AU", "W64", "RF64") and len(content) > _MAX_EMPTY_BYTES:
        raise UnusableFile(f"states that it has no samples, but holds {len(content):,} bytes; {advice}")


def _data_chunk(wav: bytes) -> tuple[int, int] | None:
    """Return where a WAV file's samples start, and their size as its header states it."""
    at = 12
    while at + 8 <= len(wav):
        size = int.from_bytes(wav[at + 4 : at + 8], "little")
        if wav[at : at + 4] == b"data":
            return at + 8, size
        at += 8 + size + size % 2
    return None


def _are_samples(rest: bytes, stated: int) -> bool:
    """Return whether the bytes after a WAV file's stated samples are more samples, not chunks, tags or padding."""
    for start in range(1 + stated % 2):  # Not every program pads an odd size.
        size = int.from_bytes(rest[start + 4 : start + 8], "little")
        if rest.startswith(_TAGS, start) or (_CHUNK_NAME.match(rest, start) and size <= len(rest)):
            return False
    return len(rest) > 8 and (not stated or any(rest))


def _is_truncated(sound: soundfile.SoundFile, frames: int) -> bool:
    sizes = _SHORT_DATA.search(sound.extra_info)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        return True
    if sound.format == "OGG":
        return "end-of-stream" in sound.extra_info.lower() or "junk after the last page" in sound.extra_info.lower()
    return frames < sound.frames and sound.format != "MP3"  # An MP3's length may be an estimate.
