"""This module opens an input file as a stream of bytes, decompressed by its suffix and, for text, turned into UTF-8."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import storage

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_KEEP_BAD_BYTES = "recordmill.keep_bad_bytes"


def _keep_bad_bytes(error: Any) -> tuple[str, int]:
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_KEEP_BAD_BYTES, _keep_bad_bytes)


def compression_of(path: str) -> str | None:
    return _CODECS.get(os.path.splitext(path)[1].lower())


@contextmanager
def open_input(path: str, encoding: str = "utf-8") -> Iterator[BinaryIO]:
    """Open a file. A failure to read it, such as a truncated archive, becomes an `InputError`."""
    codec = compression_of(path)
    try:
        with storage.open_read(path) as file:
            stream = pa.CompressedInputStream(file, codec) if codec else file
            yield stream if encoding == "utf-8" else io.BufferedReader(_Transcoder(stream, encoding))
    except UnicodeError as error:
        raise InputError(f"{path}: cannot be read with `encoding: {encoding}`: {error}") from None
    except OSError as error:
        if codec and error.errno is None:
            raise InputError(f"{path}: the {codec} data is truncated or damaged ({error})") from None
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


class _Transcoder(io.RawIOBase):
    """This stream turns text into UTF-8.

    Bytes that are not in the encoding come out as invalid UTF-8, so that only their row is rejected.
    """

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)(_KEEP_BAD_BYTES)
        self._ready = memoryview(b"")
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready and not self._ended:
            raw = self._stream.read(1 << 20)
            self._ended = not raw
            self._ready = memoryview(self._decoder.decode(raw, self._ended).encode(errors="surrogatepass"))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size
