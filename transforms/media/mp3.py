"""Count the frames of an MP3 file, so that it can be decoded to its real end.

libsndfile stops at the length that the first Xing frame states or, without one, at an estimate from the first bit rate.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from recordmill.transforms.media.errors import UnusableFile

_LOW_BIT_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BIT_RATES = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_BIT_RATES,
    (False, 3): _LOW_BIT_RATES,
}
"""In kbit/s, by whether the version is MPEG-1, and by layer."""
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2-\xff]|ID3[\x02-\x04]\0")
_TAGS = (b"TAG", b"ID3", b"APETAGEX", b"LYRICSBEGIN")


class _Header(NamedTuple):
    size: int
    samples: int
    kind: tuple[int, int, bool]
    """The layer, the sample rate and whether it is mono. These are constant within a stream."""
    xing_at: int


@dataclass
class Stream:
    """Frames that were encoded together. Concatenated files have several streams."""

    header: _Header
    xing: bytes = b""
    stated_frames: int | None = None
    """The number of frames according to the Xing frame."""
    content: bytes = b""
    count: int = 0

    @property
    def states_length(self) -> bool:
        return self.stated_frames is not None and self.stated_frames >= self.count

    @property
    def min_samples(self) -> int:
        """The number of samples in the frames, less the decoder's delay."""
        return (self.count - 1) * self.header.samples

    def as_file(self) -> bytes:
        """Return the stream as a file whose Xing frame counts all of its frames."""
        if self.states_length:
            return self.xing + self.content
        if self.header.kind[0] != 3:
            return self.content
        first = self.content
        start = bytes([first[0], first[1] | 1, 0x90 | first[2] & 0x0C, first[3]])  # No CRC, and room for the count.
        header = _parse_header(start)
        assert header is not None
        xing = start.ljust(header.xing_at, b"\0") + b"Xing\0\0\0\1" + self.count.to_bytes(4)
        return xing.ljust(header.size, b"\0") + self.content


def split_streams(mp3: bytes) -> list[Stream]:
    """Split a file into streams, without the tags between them. There are none if its frames state no bit rate."""
    streams: list[Stream] = []
    end = 0
    while found := _next_frame(mp3, end):
        start, header = found
        gap = mp3[end:start].strip(b"\0")
        if streams and gap and not gap.startswith(_TAGS) and not streams[-1].states_length:
            raise UnusableFile(f"is damaged at byte {end:,}, where no MP3 frame starts")
        stream = Stream(header)
        if _is_xing(mp3, start, header):
            stream.xing, at = mp3[start : start + header.size], header.xing_at
            stream.stated_frames = int.from_bytes(stream.xing[at + 8 : at + 12]) if mp3[start + at + 7] & 1 else None
        end = start = start + len(stream.xing)
        while (
            (frame := _parse_header(mp3[end : end + 4])) and frame.kind == header.kind and not _is_xing(mp3, end, frame)
        ):
            if end + frame.size > len(mp3):
                break
            end, stream.count = end + frame.size, stream.count + 1
        stream.content = mp3[start:end]
        streams += [stream] if stream.count else []
    return streams


def _next_frame(mp3: bytes, at: int) -> tuple[int, _Header] | None:
    """Find the next whole frame. Other bytes can look like a header, so two more must follow unless the file ends."""
    while found := _FRAME_OR_TAG.search(mp3, at):
        at = end = found.start()
        if found[0].startswith(b"ID3"):
            at += 10 + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(mp3[at + 6 : at + 10][::-1]))
            continue
        first, count = _parse_header(mp3[at : at + 4]), 0
        while first and count < 3 and (frame := _parse_header(mp3[end : end + 4])) and frame.kind == first.kind:
            end, count = end + frame.size, count + 1
        if first and end <= len(mp3) and (count == 3 or (end == len(mp3) and count == 2)):
            return at, first
        at += 1
    return None


def _is_xing(mp3: bytes, at: int, header: _Header) -> bool:
    return mp3.startswith((b"Xing", b"Info"), at + header.xing_at)


@functools.lru_cache(4096)
def _parse_header(start: bytes) -> _Header | None:
    if len(start) < 4 or start[0] != 0xFF or start[1] < 0xE0:
        return None
    version, layer, bit_rate, rate = start[1] >> 3 & 3, 4 - (start[1] >> 1 & 3), start[2] >> 4, start[2] >> 2 & 3
    if version == 1 or layer == 4 or bit_rate in (0, 15) or rate == 3:
        return None
    is_mpeg1, is_mono = version == 3, start[3] >> 6 == 3
    hertz = (44100, 48000, 32000)[rate] // {3: 1, 2: 2, 0: 4}[version]
    samples = 384 if layer == 1 else 1152 if is_mpeg1 or layer == 2 else 576
    slot = 4 if layer == 1 else 1
    slots = samples * 125 * _BIT_RATES[is_mpeg1, layer][bit_rate - 1] // (hertz * slot) + (start[2] >> 1 & 1)
    side_information = (17 if is_mono else 32) if is_mpeg1 else (9 if is_mono else 17)
    return _Header(slots * slot, samples, (layer, hertz, is_mono), 4 + side_information)
