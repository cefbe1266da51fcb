"""Files on a local disk or an object store. A path is a plain string: absolute, or a URL such as gs://bucket/name."""

import contextlib
import glob
import os
import posixpath
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, BinaryIO

from recordmill.transforms.extras import require_extra

_EXTRAS = {"gs": "gcp", "gcs": "gcp", "s3": "s3"}


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    modified: str
    """Changes whenever the content does."""


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", path) is not None


def resolve(folder: str, path: str) -> str:
    """The full form of a path that may be relative to `folder`."""
    path = path.removeprefix("file://")
    if is_remote(path):
        return path.rstrip("/")
    if is_remote(folder) and not os.path.isabs(path):
        scheme, _, rest = folder.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(rest, path))}"
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def filesystem(url: str) -> Any:
    """The fsspec file system of a URL."""
    import fsspec

    scheme = url.partition("://")[0]
    if scheme in _EXTRAS:
        require_extra(_EXTRAS[scheme], f"a {scheme}:// path")
    return fsspec.filesystem(scheme, use_listings_cache=False)


def open_read(path: str) -> BinaryIO:
    return filesystem(path).open(path, "rb") if is_remote(path) else open(path, "rb")


def read_bytes(path: str) -> bytes:
    if is_remote(path):
        return filesystem(path).cat_file(path)
    with open(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def open_write(path: str) -> Iterator[BinaryIO]:
    """Write a file that appears under its name only once it is whole, however many attempts run at once."""
    if is_remote(path):
        file = filesystem(path).open(path, "wb")
        try:
            yield file
        except BaseException:
            file.discard()
            file.closed = True
            raise
        file.close()
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            yield file
        os.replace(temporary, os.path.join(folder, name))
    finally:
        remove(temporary)


def write_bytes(path: str, content: bytes) -> None:
    with open_write(path) as file:
        file.write(content)


def exists(path: str) -> bool:
    return filesystem(path).exists(path) if is_remote(path) else os.path.exists(path)


def remove(path: str) -> None:
    """Delete a file or a whole folder, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            filesystem(path).rm(path, recursive=True)
        elif os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def info(path: str) -> FileInfo | None:
    """The size and time of a file, or None if there is no file by that name."""
    try:
        if is_remote(path):
            return _remote_info(path, filesystem(path).info(path))
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    return FileInfo(path, status.st_size, f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}Z")


def match(folder: str, pattern: str) -> list[FileInfo]:
    """The files that a name or glob matches, sorted. A real name such as `x[1].csv` means itself."""
    if found := info(resolve(folder, pattern)):
        return [found]
    full = resolve(glob.escape(folder), pattern)
    # Brackets in an existing folder's name are part of the name too.
    head, tail = re.fullmatch(r"((?:[^*?]*/)?)(.*)", resolve(folder, pattern), re.DOTALL).groups()  # type: ignore[union-attr]
    if "[" in head and exists(head):
        full = glob.escape(head) + tail
    if is_remote(full):
        scheme = full.partition("://")[0]
        listed = filesystem(full).glob(full, detail=True)
        files = [_remote_info(f"{scheme}://{name}", details) for name, details in listed.items()]
    else:
        files = [info(name) for name in glob.glob(full, recursive=True)]
    return sorted((file for file in files if file), key=lambda file: file.path)


def _remote_info(path: str, details: dict[str, Any]) -> FileInfo | None:
    if details["type"] != "file" or path.endswith("/"):
        return None
    stamps = [str(details[key]) for key in ("updated", "LastModified", "generation", "ETag") if details.get(key)]
    return FileInfo(path, int(details["size"]), " ".join(stamps))
