"""Read files whose names come from the data. A name is never a glob, and may use only certain protocols and hosts."""

import contextvars
import functools
import itertools
import os
import posixpath
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import unquote

from recordmill.schemas.errors import InputError, RecordmillError
from recordmill.schemas.urls import path_below, with_secrets, without_secrets
from recordmill.transforms.dataset.input_files import is_listed
from recordmill.transforms.media.errors import MissingFile, UnusableFile, check_size
from recordmill.transforms.runtime.dependencies import current_dependencies
from recordmill.transforms.storage import globs, storage, stores
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.signatures import LFS_POINTER, is_lfs_pointer

_STORES = ("gs://", "gcs://", "s3://")
_MAX_NAME_LENGTH = 4096
_READ_AHEAD = 16
"""The number of files that are being read, or are waiting to be decoded, at one time."""
_QUICK_READ_SECONDS, _SPARE_SECONDS = 0.001, 0.02
"""Local files are read without threads while that takes this long for each, and this long besides."""


@dataclass(frozen=True)
class Fetcher:
    """A reader of the files that one `load` step names."""

    root: str
    """The folder for relative names."""
    limit: int
    """The most bytes that a file may hold."""
    spec_paths: tuple[str, ...] = ()
    """Paths written in the spec. A name may point at their hosts, at the host of `root`, or at an object store."""
    confine: bool = True
    """Whether a name that leads outside `root` is refused."""
    listed: tuple[tuple[str, str], ...] = ()
    """The folder and the glob of each `files` source. A file that matches is allowed even outside `root`."""

    def path_of(self, name: str) -> str:
        """Return the full path of a name, or raise `UnusableFile` for a URL that may not be fetched."""
        if "\0" in name or len(name) > _MAX_NAME_LENGTH:
            raise UnusableFile("is no file's name; if the column holds the files' bytes, set `content: true`")
        name = name.removeprefix("file://")
        if not storage.is_remote(name):
            return path_below(self.root, name)
        if (full_url := with_secrets(name, self.spec_paths)) != name and self._as_listed(full_url):
            return full_url  # A `files` source lists its paths without their secrets.
        urls = filter(storage.is_remote, (self.root, *self.spec_paths))
        hosts = ("/".join(url.split("/")[:3]) + "/" for url in urls)
        if not name.startswith((*_STORES, *hosts)):
            raise UnusableFile("is a URL outside gs://, s3:// and the step's `root`, so it was not fetched")
        return name

    def read(self, name: str) -> bytes:
        """Return a file's content, or raise `UnusableFile`. A transient remote failure raises `InputError`."""
        path = self.path_of(name)
        listed = self._as_listed(path)
        if dependencies := current_dependencies():
            dependencies.files.add(listed or path)
        if not (listed or self.allows(path)):
            raise UnusableFile(
                f"leads outside {self.root}; set the step's `root` to a folder that holds it, "
                "or add `confine: false` if the data may name any file"
            )
        content = self._read_content(name, listed or path)
        check_size(len(content), self.limit, "holds")  # A store may decompress an object as it serves it.
        if is_lfs_pointer(content):
            raise UnusableFile(f"is {LFS_POINTER}")
        return content

    def allows(self, path: str) -> bool:
        """Return whether `confine` lets a full path be read."""
        return not (self.confine and self._leaves_root(path)) or self._as_listed(path) is not None

    def is_watched(self, name: str, folder: str, ignored: frozenset[str]) -> bool:
        """Return whether a change to a file shows in the source's listing, or in that of a media folder."""
        try:
            path = self.path_of(name)
        except UnusableFile:
            return True  # No file is read.
        if is_listed(members.stored_path(path), folder, ignored):
            return True
        return self._as_listed(path) is not None or not self.allows(path)

    def _as_listed(self, path: str) -> str | None:
        """Return a path as a `files` source lists it, or None. `..` is resolved without following links."""
        if not self.listed:
            return None
        file, member = members.split(path) or (path, None)
        if not storage.is_remote(file):
            file = os.path.normpath(file)
        elif ".." in unquote(file).split("/"):
            return None
        if not any(_matcher(folder, pattern)(file) for folder, pattern in self.listed):
            return None
        return file if member is None else file + members.SEPARATOR + member

    def _leaves_root(self, path: str) -> bool:
        """Return whether a path leads outside `root`, as written or through a link."""
        file, _ = members.split(path) or (path, None)
        root, _ = members.split(posixpath.join(self.root, "x")) or (self.root, None)
        if storage.is_remote(file) or storage.is_remote(root):
            return not _is_within(*(posixpath.normpath(unquote(without_secrets(url))) for url in (file, root)))
        return not _is_within(os.path.realpath(file), os.path.realpath(root))

    def _read_content(self, name: str, path: str) -> bytes:
        hint = f" (looked for {path})" if path != name else ""
        try:
            if storage.is_remote(path) and not members.split(path) and (content := self._fetch_in_one_request(path)):
                return content
            found = storage.info(path)
            if found is None:
                is_there = storage.exists(path) or os.path.islink(path)
                raise UnusableFile(f"is not a regular file{hint}") if is_there else FileNotFoundError
            check_size(found.size, self.limit, "holds")
            return storage.read_bytes(path)
        except (UnusableFile, RecordmillError):
            raise
        except FileNotFoundError:
            if not (os.path.isabs(name) or "://" in name):
                hint += "; names are relative to the step's `root`, by default the spec's folder"
            raise MissingFile(f"does not exist{hint}") from None
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            if storage.is_remote(path) and not isinstance(error, PermissionError):
                # A retry may succeed, and the set of rejected rows must not depend on luck.
                raise InputError(f"cannot read {path}: {cause}") from None
            raise UnusableFile(f"cannot be read: {cause}") from None

    def _fetch_in_one_request(self, url: str) -> bytes | None:
        """Return an object's content, or None if it is empty or too large, or exists but the request fails."""
        try:
            content = stores.read_range(url, 0, self.limit + 1)
        except OSError as error:
            # Only this error tells why: over HTTP, `info` takes any failure for a missing file.
            if isinstance(error, FileNotFoundError) or storage.info(url) is None:
                raise
            return None
        return content if len(content) <= self.limit else None

    def read_ahead(self, names: Iterable[str]) -> Iterator[Future[bytes]]:
        """Yield a future of `read` for each name, in order. If reads are remote or slow, several run ahead.

        Handing a file over from another thread takes longer than reading it from the page cache.
        """
        names, spare = iter(names), _SPARE_SECONDS
        for name in names:
            if spare < 0 or storage.is_remote(name) or storage.is_remote(self.root):
                yield from self._read_in_threads(itertools.chain([name], names))
                return
            read, started = Future[bytes](), time.perf_counter()
            try:
                read.set_result(self.read(name))
            except UnusableFile as error:
                read.set_exception(error)
            spare += _QUICK_READ_SECONDS - (time.perf_counter() - started)
            yield read

    def _read_in_threads(self, names: Iterable[str]) -> Iterator[Future[bytes]]:
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            futures = (pool.submit(contextvars.copy_context().run, self.read, name) for name in names)
            waiting = deque(itertools.islice(futures, _READ_AHEAD))
            while waiting:
                yield waiting.popleft()
                waiting.extend(itertools.islice(futures, 1))


@functools.lru_cache(64)
def _matcher(folder: str, pattern: str) -> Callable[[str], bool]:
    """Return a predicate for whether `storage.match` would return a full path."""
    fixed = storage.fixed_folder(folder, pattern)
    matches = globs.matcher(storage.resolve(folder, pattern)[len(fixed) :])
    return lambda path: path.startswith(fixed) and matches(path[len(fixed) :])


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(posixpath.join(folder, ""))
