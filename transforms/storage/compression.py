"""Streaming decompression. Truncated or damaged data raises an `OSError` whose `errno` is None."""

import io
import lzma
import os
import re
from collections.abc import Callable
from typing import Any, BinaryIO

from recordmill.schemas.urls import without_secrets

SUFFIXES = {"gzip": ".gz", "bz2": ".bz2", "zstd": ".zst", "xz": ".xz"}
_CODECS = {suffix: codec for codec, suffix in SUFFIXES.items()}
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
)
_HEAD_BYTES = 512
_MAX_WINDOW = 1 << 31
_CHUNK_BYTES = 8 << 10
"""How much input is decompressed at a time. Even at zstd's highest ratio, the result fits in memory."""


def compression_of(path: str) -> str | None:
    """Return the codec that a file's suffix names. In a URL the suffix precedes the query string."""
    return _CODECS.get(os.path.splitext(without_secrets(path.rpartition("!/")[2]))[1].lower())


def detect_codec(head: bytes) -> str | None:
    """Return the codec whose data starts with these bytes."""
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None


def peek_head(file: BinaryIO) -> bytes:
    """Return the first bytes of a file that has just been opened, and leave it at its start."""
    if isinstance(file, io.BufferedReader):
        return file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def open_decompressed(file: BinaryIO, codec: str) -> BinaryIO:
    """Return a stream of the decompressed content of a file that is at its start."""
    import pyarrow as pa

    if codec == "xz":
        return io.BufferedReader(_MultiFrameStream(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError))
    if codec == "zstd":
        return io.BufferedReader(_ZstdStream(file))
    return io.BufferedReader(pa.CompressedInputStream(file, codec))


class _ZstdStream(io.RawIOBase):
    """A zstd stream. It uses Arrow's codec, which is faster, until a frame's window is too large for that."""

    def __init__(self, file: BinaryIO) -> None:
        import pyarrow as pa

        self._file, self._offset = file, 0
        # Arrow closes the file along with its stream, so that is kept even when it is no longer read.
        self._stream = self._arrow_stream = pa.CompressedInputStream(file, "zstd")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = self._stream.readinto(buffer)
        except OSError as error:
            if self._stream is not self._arrow_stream or "too much memory" not in str(error):
                raise
            self._switch_to_zstandard()
            size = self._stream.readinto(buffer)
        self._offset += size
        return size

    def _switch_to_zstandard(self) -> None:
        """Restart with the codec that allows large windows, and skip the bytes already returned."""
        import zstandard

        self._file.seek(0)
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        self._stream = io.BufferedReader(_MultiFrameStream(self._file, decompressor.decompressobj, zstandard.ZstdError))
        left = self._offset
        while left and (piece := self._stream.read(min(left, 1 << 20))):
            left -= len(piece)


class _MultiFrameStream(io.RawIOBase):
    """A stream that decompresses one frame after another.

    The libraries' own readers end silently: xz's at a damaged later frame, and zstd's at a truncated one.
    """

    def __init__(self, file: BinaryIO, new_decoder: Callable[[], Any], error_type: type[Exception]) -> None:
        self._file, self._new_decoder, self._error_type = file, new_decoder, error_type
        self._decoder: Any = None
        self._has_ended_a_frame = False
        self._unused, self._ready = b"", memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            compressed, self._unused = self._unused or self._file.read(_CHUNK_BYTES), b""
            if not compressed and self._decoder is None:
                return 0
            if not compressed:
                raise OSError("it ends in the middle of a frame")
            self._ready = memoryview(self._decompress(compressed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def _decompress(self, compressed: bytes) -> bytes:
        if self._decoder is None:
            compressed = (
                compressed.lstrip(b"\0") if self._has_ended_a_frame else compressed
            )  # Padding may follow a frame.
            if not compressed:
                return b""
            self._decoder = self._new_decoder()
        try:
            content = self._decoder.decompress(compressed)
        except self._error_type as error:
            raise OSError(str(error)) from None
        if self._decoder.eof:
            self._unused, self._decoder = self._decoder.unused_data, None
            self._has_ended_a_frame = True
        return content
