"""Input files as byte streams: decompressed according to their suffix and, for text, transcoded to UTF-8."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import read_budget, storage
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.compression import SUFFIXES, detect_codec, open_decompressed, peek_head
from recordmill.transforms.storage.compression import compression_of as compression_of
from recordmill.transforms.storage.signatures import NEEDS_MEMBERS, is_tar, unreadable_kind

_SMALL_BYTES = 64 << 10
_KEEP_BAD_BYTES = "recordmill.keep_bad_bytes"


def _keep_bad_bytes(error: Any) -> tuple[str, int]:
    """Map undecodable bytes to lone surrogates. Unlike `surrogateescape`, this covers bytes below 128."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_KEEP_BAD_BYTES, _keep_bad_bytes)


@contextmanager
def open_stored(path: str) -> Iterator[BinaryIO]:
    """Open an input without decompressing it. Raise an `InputError` if it fails or no format can read it."""
    try:
        with storage.open_read(path) as file:
            _refuse_unreadable(path, peek_head(file))
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def open_input(path: str, encoding: str = "utf-8", listed_size: int | None = None) -> Iterator[BinaryIO]:
    """Open an input, decompressed and as UTF-8. Any failure, such as truncated gzip data, is an `InputError`.

    Args:
        path: The file.
        encoding: Its encoding. With "utf-8" the bytes pass through unchanged, which also suits binary formats.
        listed_size: Its size, if known from a listing. A small file is then read in one system call.
    """
    codec = compression_of(path)
    if (budget := read_budget.current()) and path in budget.heads:
        yield io.BufferedReader(io.BytesIO(budget.heads[path]))
        return
    try:
        with _open_raw(path, listed_size) as stream:
            _refuse_unreadable(path, head := peek_head(stream))
            if codec:
                stream = open_decompressed(stream, codec)
                _refuse_unreadable(path, peek_head(stream))
            elif found := detect_codec(head):
                raise InputError(f"{path} is {found} data; give it the suffix {SUFFIXES[found]}")
            stream = read_budget.meter(stream, codec)
            yield stream if encoding == "utf-8" else io.BufferedReader(_Transcoder(stream, _decoder_of(encoding)))
    except UnicodeError as error:
        raise InputError(f"{path}: cannot be read with `encoding: {encoding}`: {error}") from None
    except OSError as error:
        if codec and error.errno is None:
            raise InputError(f"{path}: the {codec} data is truncated or damaged ({error})") from None
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _open_raw(path: str, listed_size: int | None) -> BinaryIO:
    """Open a file, reading a small local one in one call. Each further system call would release the GIL."""
    if listed_size is None or listed_size >= _SMALL_BYTES or storage.is_remote(path) or members.split(path):
        return storage.open_read(path)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.read(descriptor, _SMALL_BYTES)
    finally:
        os.close(descriptor)
    return io.BytesIO(content) if len(content) == listed_size else storage.open_read(path)


def check_readable(path: str) -> None:
    """Raise an `InputError` if a file holds something that no format reads."""
    with open_stored(path):
        pass


def _refuse_unreadable(path: str, head: bytes) -> None:
    if kind := unreadable_kind(head):
        raise InputError(f"{path} is {kind}")
    if is_tar(head):
        suffix = ".tar" + SUFFIXES.get(compression_of(path) or "", "")
        rename = "" if members.is_archive(path) else f"give it the suffix {suffix}, and "
        raise InputError(f"{path} is a tar archive; {rename}{NEEDS_MEMBERS}")


def normalize_newlines(stream: BinaryIO) -> BinaryIO:
    """Return UTF-8 text with an LF in place of every CR and CRLF."""
    return io.BufferedReader(_Transcoder(stream, io.IncrementalNewlineDecoder(_decoder_of("utf-8"), translate=True)))


def _decoder_of(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)(_KEEP_BAD_BYTES)


class _Transcoder(io.RawIOBase):
    """A stream that converts text to UTF-8.

    Bytes that are invalid in the encoding come out as invalid UTF-8, so that only their row is rejected.
    """

    def __init__(self, stream: BinaryIO, decoder: codecs.IncrementalDecoder | io.IncrementalNewlineDecoder) -> None:
        self._stream = stream
        self._decoder = decoder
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
