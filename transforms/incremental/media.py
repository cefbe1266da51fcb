"""The media files that a partition depends on, each identified by a stamp: its size and modification time."""

import contextlib
import threading
from collections.abc import Iterable, Sequence

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.urls import with_secrets, without_secrets
from recordmill.transforms.dataset.input_files import MediaFolder, revision_of
from recordmill.transforms.incremental.partitions import Partition
from recordmill.transforms.steps.base.context import PlannedStep
from recordmill.transforms.steps.load.step import Load
from recordmill.transforms.storage import storage, stores
from recordmill.transforms.storage.archives import members

Stamps = dict[str, str | None]
"""The stamp of each file, by its path without URL secrets. It is None for a missing file."""


class MediaStamps:
    """Current stamps: from the listings taken when the build started, or else by asking the store."""

    def __init__(self, folders: Sequence[MediaFolder], steps: Iterable[PlannedStep], version_folder: str) -> None:
        self._folders, self._version_folder = folders, version_folder
        self._fetchers = [each.step.fetcher for each in steps if isinstance(each.step, Load)]
        self._paths_with_secrets = [path for fetcher in self._fetchers for path in (fetcher.root, *fetcher.spec_paths)]
        self._lock = threading.Lock()
        self._listed: dict[str, str] | None = None

    def of(self, paths: Iterable[str]) -> Stamps:
        """Return the current stamps of several files."""
        stamps = {path: self._listing().get(path) for path in paths}
        unlisted = [path for path, stamp in stamps.items() if stamp is None]
        return stamps | dict(zip(unlisted, stores.for_each(self.stamp, unlisted), strict=True))

    def stamp(self, path: str) -> str | None:
        """Return a file's current stamp, or None if it is missing or no step may read it."""
        if stamp := self._listing().get(path):
            return stamp
        path = with_secrets(path, self._paths_with_secrets)
        with contextlib.suppress(OSError, RecordmillError):
            # Do not even look up a path that `confine` forbids.
            if any(fetcher.allows(path) for fetcher in self._fetchers) and (file := storage.info(path)):
                return f"{file.size} {revision_of(file)}"
        return None

    def _listing(self) -> dict[str, str]:
        with self._lock:
            if self._listed is None:
                pairs = (pair for each in self._folders for pair in each.stamps(self._version_folder))
                self._listed = {without_secrets(path): stamp for path, stamp in pairs}
            return self._listed


class RequestedFiles(set[str]):
    """The `files` of a `Dependencies`: records the stamp of each media file that a partition's steps request.

    A file is stamped before it is read, so no change is missed. The set itself holds the partition's own files, which
    need no stamp.
    """

    def __init__(self, media: MediaStamps, partition: Partition) -> None:
        super().__init__(each.path for file in partition.files for each in file.stored)
        self._media = media
        self.stamps: Stamps = {}

    def add(self, path: str) -> None:
        path = storage.resolve("/", members.stored_path(path))
        if path not in self and (public := without_secrets(path)) not in self.stamps:
            self.stamps.setdefault(public, self._media.stamp(public))
