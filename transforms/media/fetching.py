"""Reading files whose names come from the data. A name is never a pattern, and cannot choose just any protocol."""

import contextlib
import contextvars
import itertools
import os
import posixpath
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from recordmill.schemas.errors import InputError, RecordmillError
from recordmill.transforms.media.unusable import Unusable, check_size
from recordmill.transforms.runtime.watch import current_watch
from recordmill.transforms.storage import storage, stores
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.signatures import LFS_POINTER, is_lfs_pointer

_STORES = ("gs://", "gcs://", "s3://")
_LONGEST_NAME = 4096
_OVERLAP = 16
"""How many files are being read, or wait to be decoded, at one time."""


@dataclass(frozen=True)
class Fetcher:
    root: str
    """The folder for relative names."""
    limit: int
    spelled: tuple[str, ...] = ()
    """Paths that the spec gives. Besides object stores, a name can point at their hosts and that of `root`."""
    confine: bool = False
    """Whether a name that leads outside `root` is refused."""

    def path_of(self, name: str) -> str:
        if "\0" in name or len(name) > _LONGEST_NAME:
            raise Unusable("is no file's name; if the column holds the files' bytes, set `content: true`")
        name = name.removeprefix("file://")
        if not storage.is_remote(name):
            return posixpath.join(self.root, name)
        hosts = ("/".join(url.split("/")[:3]) + "/" for url in (self.root, *self.spelled) if storage.is_remote(url))
        if not name.startswith((*_STORES, *hosts)):
            raise Unusable("is a URL outside gs://, s3:// and the step's `root`, so it was not fetched")
        return name

    def leaves_root(self, name: str) -> bool:
        """Return whether a name, as it is spelled, leads outside `root`."""
        return not _is_within(posixpath.normpath(self.path_of(name)), posixpath.normpath(self.root))

    def read(self, name: str) -> bytes:
        path = self.path_of(name)
        if watch := current_watch():
            watch.files.add(path)
        if self.confine and self._escapes(name, path):
            raise Unusable(f"leads outside {self.root}, which `confine` forbids")
        content = self._content(name, path)
        check_size(len(content), self.limit, "holds")  # A store may unpack an object as it serves it.
        if is_lfs_pointer(content):
            raise Unusable(f"is {LFS_POINTER}")
        return content

    def _escapes(self, name: str, path: str) -> bool:
        """Return whether a name leads outside `root`, by its spelling or through a link."""
        if storage.is_remote(path) or storage.is_remote(self.root):
            return self.leaves_root(name)
        member = members.split(path)
        return not _is_within(os.path.realpath(member[0] if member else path), os.path.realpath(self.root))

    def _content(self, name: str, path: str) -> bytes:
        looked = f" (looked for {path})" if path != name else ""
        try:
            if storage.is_remote(path) and not members.split(path) and (content := self._in_one_request(path)):
                return content
            found = storage.info(path)
            if found is None:
                raise Unusable(("is not a regular file" if storage.exists(path) else "does not exist") + looked)
            check_size(found.size, self.limit, "holds")
            return storage.read_bytes(path)
        except (Unusable, RecordmillError):
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            if storage.is_remote(path) and not isinstance(error, FileNotFoundError | PermissionError):
                # The same request may succeed next time, and which rows are rejected must not depend on that.
                raise InputError(f"cannot read {path}: {cause}") from None
            raise Unusable(f"cannot be read: {cause}") from None

    def _in_one_request(self, url: str) -> bytes | None:
        """Return an object's content, or None if it is absent, empty or too large, or the request fails."""
        with contextlib.suppress(OSError), stores.connected(url) as store:
            content = store.cat_file(url, start=0, end=self.limit + 1)
            return content if len(content) <= self.limit else None
        return None

    def read_ahead(self, names: Iterable[str]) -> Iterator[Future[bytes]]:
        """The outcome of `read` for each name, in order."""
        with ThreadPoolExecutor(_OVERLAP) as pool:
            futures = (pool.submit(contextvars.copy_context().run, self.read, name) for name in names)
            waiting = deque(itertools.islice(futures, _OVERLAP))
            while waiting:
                yield waiting.popleft()
                waiting.extend(itertools.islice(futures, 1))


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(posixpath.join(folder, ""))
