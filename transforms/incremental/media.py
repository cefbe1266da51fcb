"""A part depends on the media files that it asked for. Each is known here by its size and time."""

import contextlib
import threading
from collections.abc import Iterable, Sequence

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.urls import with_secrets, without_secrets
from recordmill.transforms.dataset.watching import MediaFolder, revision_of
from recordmill.transforms.incremental.parts import SourcePart
from recordmill.transforms.steps.base.step import Step
from recordmill.transforms.steps.load.step import Load
from recordmill.transforms.storage import storage, stores
from recordmill.transforms.storage.archives import members

Stamps = dict[str, str | None]
"""The size and revision of each file, by its path without secrets, or None for a file that is not there."""


class MediaStamps:
    """Takes the stamps from the listings that the build started with, and looks up the files that those lack."""

    def __init__(self, folders: Sequence[MediaFolder], steps: Iterable[Step], version_folder: str) -> None:
        self._folders, self._version_folder = folders, version_folder
        self._fetchers = [step.fetcher for step in steps if isinstance(step, Load)]
        self._spelled = [path for fetcher in self._fetchers for path in (fetcher.root, *fetcher.spelled)]
        self._lock = threading.Lock()
        self._listed: dict[str, str] | None = None

    def of(self, paths: Iterable[str]) -> Stamps:
        """Return the stamps that the files of an earlier result have now."""
        stamps = {path: self._listing().get(path) for path in paths}
        unlisted = [path for path, stamp in stamps.items() if stamp is None]
        return stamps | dict(zip(unlisted, stores.for_each(self.stamp, unlisted), strict=True))

    def stamp(self, path: str) -> str | None:
        if stamp := self._listing().get(path):
            return stamp
        path = with_secrets(path, self._spelled)
        with contextlib.suppress(OSError, RecordmillError):
            # A file that every step refuses unread is not looked up either.
            if any(fetcher.allows(path) for fetcher in self._fetchers) and (file := storage.info(path)):
                return f"{file.size} {revision_of(file)}"
        return None

    def _listing(self) -> dict[str, str]:
        with self._lock:
            if self._listed is None:
                pairs = (pair for each in self._folders for pair in each.stamps(self._version_folder))
                self._listed = {without_secrets(path): stamp for path, stamp in pairs}
            return self._listed


class AskedFiles(set[str]):
    """The files that a part asks for, apart from its own. Each is stamped before it is read, so no change is missed."""

    def __init__(self, media: MediaStamps, part: SourcePart) -> None:
        super().__init__(each.path for file in part.files for each in file.stored)
        self._media = media
        self.stamps: Stamps = {}

    def add(self, path: str) -> None:
        path = storage.resolve("/", members.stored_path(path))
        if path not in self and (public := without_secrets(path)) not in self.stamps:
            self.stamps.setdefault(public, self._media.stamp(public))
