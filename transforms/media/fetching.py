"""Reading files whose names come from the data. A name is never a pattern, and cannot choose just any protocol."""

import itertools
import posixpath
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from recordmill.schemas.errors import InputError, RecordmillError
from recordmill.transforms.media.unusable import Unusable, check_size
from recordmill.transforms.storage import storage

_STORES = ("gs://", "gcs://", "s3://")
_OVERLAP = 16
"""How many files are being read, or wait to be decoded, at one time."""


@dataclass(frozen=True)
class Fetcher:
    root: str
    """The folder for relative names."""
    limit: int
    spelled: tuple[str, ...] = ()
    """Paths that the spec gives. Besides object stores, a name can point at their hosts and that of `root`."""

    def path_of(self, name: str) -> str:
        name = name.removeprefix("file://")
        if not storage.is_remote(name):
            return posixpath.join(self.root, name)
        hosts = ("/".join(url.split("/")[:3]) + "/" for url in (self.root, *self.spelled) if storage.is_remote(url))
        if not name.startswith((*_STORES, *hosts)):
            raise Unusable("is a URL outside gs://, s3:// and the step's `root`, so it was not fetched")
        return name

    def read(self, name: str) -> bytes:
        path = self.path_of(name)
        try:
            found = storage.info(path)
            if found is None:
                problem = "is not a regular file" if storage.exists(path) else "does not exist"
                raise Unusable(problem + (f" (looked for {path})" if path != name else ""))
            check_size(found.size, self.limit, "holds")
            return storage.read_bytes(path)
        except (Unusable, RecordmillError):
            raise
        except Exception as error:
            if storage.is_remote(path) and not isinstance(error, FileNotFoundError | PermissionError):
                # The same request may succeed next time, and which rows are rejected must not depend on that.
                raise InputError(f"cannot read {path}: {error}") from None
            raise Unusable(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None

    def read_ahead(self, names: Iterable[str]) -> Iterator[Future[bytes]]:
        """The outcome of `read` for each name, in order."""
        with ThreadPoolExecutor(_OVERLAP) as pool:
            futures = (pool.submit(self.read, name) for name in names)
            waiting = deque(itertools.islice(futures, _OVERLAP))
            while waiting:
                yield waiting.popleft()
                waiting.extend(itertools.islice(futures, 1))
