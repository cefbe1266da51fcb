"""Files that lie on a disk or a store under their own names are read here. `storage` adds the members of archives."""

import os
import re
import stat
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, BinaryIO

from recordmill.transforms.storage import stores

READ_AHEAD = 4 << 20


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    modified: str
    """Changes whenever the content does."""


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", path) is not None


def open_read(path: str, read_ahead: int = READ_AHEAD) -> BinaryIO:
    if is_remote(path):
        with stores.connected(path) as store:
            return store.open(path, "rb", block_size=read_ahead)
    return open(path, "rb")


def read_range(path: str, start: int, size: int) -> bytes:
    if is_remote(path):
        with stores.connected(path) as store:
            return store.cat_file(path, start, start + size)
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
    return FileInfo(path, status.st_size, f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}Z")


def remote_info(path: str, details: dict[str, Any] | None) -> FileInfo | None:
    if details is None or details["type"] != "file" or path.endswith("/"):
        return None
    return FileInfo(path, int(details["size"]), stores.stamp(details))
