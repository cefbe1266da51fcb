"""Flushing files to disk (fsync), so that `CURRENT` names a complete version even after a power cut.

Object stores need none of this, since an object only appears once it is stored.
"""

import errno
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from recordmill.transforms.storage import storage

_FLUSHES_AT_ONCE = 16
"""A journalling file system serves concurrent flushes with one commit."""


def start_flush(file: BinaryIO, start: int, stop: int) -> None:
    """Start writing a byte range of a local file to disk in the background, so that `flush_version` waits less.

    On Linux, `POSIX_FADV_DONTNEED` starts the write-back of dirty pages and leaves them in the cache.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)


def flush_version(folder: str) -> None:
    """Flush the files in a folder, and the directory entries that lead to them."""
    if storage.is_remote(folder):
        return
    paths = [os.path.dirname(folder)]
    for path, _, names in os.walk(folder):
        paths += [path, *(os.path.join(path, name) for name in names if not storage.TEMPORARY_NAME.fullmatch(name))]
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(_flush_path, paths))


def update_durably(path: str, change: Callable[[bytes | None], bytes | None]) -> None:
    """Like `storage.update`, but a power cut leaves either the old content or the new."""
    if storage.is_remote(path):
        storage.update(path, change)
        return
    folder = os.path.dirname(path)
    with storage.locked(folder):
        content = change(storage.read_if_present(path))
        if content is None:
            return
        with storage.open_write(path) as file:
            file.write(content)
            file.flush()
            _flush(file.fileno())
        _flush_path(folder)


def _flush_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some mounted file systems cannot flush.
            raise
