"""A part depends on the media files that it asked for. Each is known here by its size and time."""

import contextlib
import posixpath
import threading
from collections.abc import Iterable, Sequence

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.dataset.watching import MediaFolder
from recordmill.transforms.incremental.parts import SourcePart
from recordmill.transforms.steps.load import Load
from recordmill.transforms.steps.step import Step
from recordmill.transforms.storage import storage, stores
from recordmill.transforms.storage.archives import members

Stamps = dict[str, str | None]
"""The size and time of each file, by its path, or None for a file that is not there."""


class MediaStamps:
    """Takes the stamps from the listings that the build started with, and looks up the files that those lack."""

    def __init__(self, folders: Sequence[MediaFolder], steps: Iterable[Step], version_folder: str) -> None:
        self._folders, self._version_folder = folders, version_folder
        roots = (step.fetcher.root for step in steps if isinstance(step, Load) and step.fetcher.confine)
        self._confines = [_as_folder(members.stored_path(root)) for root in roots]
        self._lock = threading.Lock()
        self._listed: dict[str, str] | None = None

    def used_by(self, part: SourcePart, paths: Iterable[str]) -> Stamps:
        """Return the stamps of the files that a part asked for, apart from its own, which its key covers."""
        own = {each.path for file in part.files for each in file.stored}
        return self.of({storage.resolve("/", members.stored_path(path)) for path in paths} - own)

    def of(self, paths: Iterable[str]) -> Stamps:
        stamps = {path: self._listing().get(path) for path in paths}
        unlisted = [path for path, stamp in stamps.items() if stamp is None and self._may_look_at(path)]
        return stamps | dict(zip(unlisted, stores.for_each(_stamp, unlisted), strict=True))

    def _listing(self) -> dict[str, str]:
        with self._lock:
            if self._listed is None:
                self._listed = dict(pair for each in self._folders for pair in each.stamps(self._version_folder))
            return self._listed

    def _may_look_at(self, path: str) -> bool:
        """Return whether a path is within every root that `confine` keeps the build in."""
        return all(_as_folder(path).startswith(root) for root in self._confines)


def _as_folder(path: str) -> str:
    return posixpath.join(posixpath.normpath(path), "")


def _stamp(path: str) -> str | None:
    with contextlib.suppress(OSError, RecordmillError):
        if file := storage.info(path):
            return f"{file.size} {file.modified}"
    return None
