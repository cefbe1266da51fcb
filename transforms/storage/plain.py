"""Files that lie on a disk or a store under their own names are read here. `storage` adds the members of archives."""

import os
import re
import shutil
import stat
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, BinaryIO

from recordmill.transforms.storage import stores
from recordmill.transforms.storage.compression import codec_of, decompressed, head_of

READ_AHEAD = 4 << 20
_URL = re.compile(r"[a-z][a-z0-9+]+://")


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    modified: str
    """The time, and then a revision that changes whenever the content does: on a disk, the ctime and `#INODE`."""
    encoded: bool = field(default=False, kw_only=True)
    """Whether the store keeps it compressed. Then `size` is not the content's, and it can be fetched only whole."""


def is_remote(path: str) -> bool:
    return _URL.match(path) is not None


def open_read(path: str) -> BinaryIO:
    if not is_remote(path):
        return open(path, "rb")
    with stores.connected(path) as store:
        file = store.open(path, "rb", block_size=READ_AHEAD)
        if not stores.is_encoded(getattr(file, "details", {})):
            return file
        file.close()
        return _decoded_copy(path, file.size)


def _decoded_copy(url: str, stored_size: int) -> BinaryIO:
    """Return a temporary file with an encoded object's content."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115  The caller closes it.
    with tempfile.NamedTemporaryFile(prefix="recordmill-") as download:
        stores.download_as_stored(url, download.name)
        with open(download.name, "rb") as file:
            is_packed = os.path.getsize(download.name) == stored_size and codec_of(head_of(file)) == "gzip"
            if is_packed and url.lower().endswith(".gz"):
                # Unless it is gzipped twice, name and encoding tell of one compression, which the reader undoes.
                is_packed = codec_of(head_of(decompressed(file, "gzip"))) == "gzip"
        with open(download.name, "rb") as file:
            shutil.copyfileobj(decompressed(file, "gzip") if is_packed else file, copy, 1 << 20)
    copy.seek(0)
    return copy


def read_range(path: str, start: int, size: int) -> bytes:
    if is_remote(path):
        with stores.connected(path) as store:
            return store.cat_file(path, start=start, end=start + size)
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, start)


def info(path: str) -> FileInfo | None:
    if is_remote(path):
        return remote_info(path, stores.details(path))
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    time = f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}Z"
    return FileInfo(path, status.st_size, f"{time} {status.st_ctime_ns} #{status.st_ino}")


def remote_info(path: str, details: dict[str, Any] | None) -> FileInfo | None:
    if details is None or details["type"] != "file" or path.endswith("/"):
        return None
    return FileInfo(path, int(details["size"]), stores.stamp(details), encoded=stores.is_encoded(details))
