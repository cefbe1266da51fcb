"""This module notices that a build's inputs have changed. It lists the files, and does not read them."""

import contextlib
import hashlib
import os
import posixpath
import re
import secrets
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill.schemas.errors import InputError
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.storage import FileInfo

_PROJECT_SUFFIXES = frozenset({".log", ".out", ".err", ".yaml", ".yml", ".py", ".pyc", ".ipynb", ".sh"})
_TEXT_SUFFIXES = _PROJECT_SUFFIXES | {".txt", ".md", ".html", ".json", ".jsonl", ".csv", ".tsv", ".xml"}
_INODE = re.compile(r" #\d+(?=\0|$)")
"""It is left out while a build runs, since a mounted store numbers its files anew on each machine, and over time."""


@dataclass(frozen=True)
class MediaFolder:
    """A `load` step reads from this folder.

    It may hold millions of files, so only a digest of their listing travels in the graph. The listing itself waits in
    the version's folder, and is read only if the digest no longer matches.
    """

    path: str
    ignored: frozenset[str]
    """The suffixes and the paths of files that the step does not load."""
    digest: str
    listing: bytes | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return MediaFolder, (self.path, self.ignored, self.digest)

    @classmethod
    def of(cls, path: str, kind: str, *, holds_project: bool) -> "MediaFolder":
        """List a folder and return its present state. If it is the spec's own, its logs and scripts are not inputs."""
        ignored = ignored_suffixes(kind, holds_project=holds_project)
        files = _list_media(path, ignored)
        ignored |= _own_output(files)
        listing = _encode_listing(path, [file for file in files if file.path not in ignored])
        return cls(path, ignored, hashlib.sha256(listing).hexdigest(), listing)

    def save(self, version_folder: str) -> None:
        if self.listing is not None:
            storage.write_bytes(self._listing_path(version_folder), self.listing)

    def check(self, version_folder: str) -> None:
        """Raise `InputError` if a file has changed or vanished since the folder was listed.

        Files that have arrived since are left for the next build, whatever times they bear.
        """
        now = _encode_listing(self.path, _list_media(self.path, self.ignored))
        if hashlib.sha256(now).hexdigest() == self.digest:
            return
        first = self._first_listing(version_folder)
        first, now = (re.sub(_INODE.pattern.encode(), b"", listing) for listing in (first, now))
        if gone := set(_listed_files(first)).difference(_listed_files(now)):
            raise InputError(_changed_message(self.path + min(gone)[0].decode(errors="surrogatepass")))

    def stamps(self, version_folder: str) -> Iterator[tuple[str, str]]:
        """Yield the full path of each file that was listed, with its size and time."""
        for name, size, time in _listed_files(self._first_listing(version_folder)):
            yield self.path + name.decode(errors="surrogatepass"), f"{size.decode()} {time.decode()}"

    def _first_listing(self, version_folder: str) -> bytes:
        listing = storage.read_if_present(self._listing_path(version_folder)) if self.listing is None else self.listing
        if listing is None:
            raise InputError(_changed_message(f"a file in {self.path}"))
        return listing

    def _listing_path(self, version_folder: str) -> str:
        return storage.join(version_folder, versions.WORK, f"media-{self.digest}")


@dataclass(frozen=True)
class Watched:
    """This holds the inputs as they were when a build started."""

    files: Sequence[FileInfo] = ()
    folders: Sequence[MediaFolder] = ()

    def save(self, version_folder: str) -> None:
        """Leave in the version's folder what `check` needs on a worker."""
        for folder in self.folders:
            folder.save(version_folder)

    def check(self, version_folder: str) -> None:
        files = [file for file in self.files if file.modified]  # A stand-in for rows in memory has no time.
        found = storage.infos(file.path for file in files)
        for file in files:
            now = found[file.path]
            if now is None or now.size != file.size or _INODE.sub("", now.modified) != _INODE.sub("", file.modified):
                raise InputError(_changed_message(file.path))
        for folder in self.folders:
            folder.check(version_folder)


def _changed_message(subject: str) -> str:
    return f"{subject} changed or vanished while the build ran, so nothing was published; build again"


def revision_of(file: FileInfo) -> str:
    """Return a text that differs if a file has changed. If its server gives no sign of that, it differs each time."""
    return secrets.token_hex() if not file.modified and storage.is_remote(file.path) else file.modified


def can_list(folder: str) -> bool:
    return not folder.startswith(("http://", "https://"))


def ignored_suffixes(kind: str, *, holds_project: bool) -> frozenset[str]:
    """Return the suffixes of the files that the listing for a kind of media leaves out."""
    return _TEXT_SUFFIXES if kind != "bytes" else _PROJECT_SUFFIXES if holds_project else frozenset()


def is_listed(path: str, folder: str, ignored: frozenset[str]) -> bool:
    """Return whether the listing of a media folder shows a file, or would if the file were there."""
    start = posixpath.join(folder, "")
    if not (path.startswith(start) and can_list(folder)) or posixpath.splitext(path)[1].lower() in ignored:
        return False
    return not any(name != "." and _is_skipped(name) for name in path[len(start) :].split("/"))


def _is_skipped(name: str) -> bool:
    """Return whether a name is hidden, or belongs to Python's own folders or to a dataset that lies inside."""
    return (
        name.startswith(".")
        or name in (versions.CURRENT, versions.ROLLBACKS, "__pycache__", "site-packages")
        or versions.VERSION_NAME.fullmatch(name.removesuffix(leases.SUFFIX)) is not None
    )


def _list_media(folder: str, ignored: frozenset[str]) -> list[FileInfo]:
    files = storage.walk(folder, _is_skipped, follow_links=True) if can_list(folder) else []
    return [file for file in files if ignored.isdisjoint([file.path, posixpath.splitext(file.path)[1].lower()])]


def _own_output(files: Sequence[FileInfo]) -> set[str]:
    """Return the paths, among `files`, that this process's standard output and error go to."""
    paths = set()
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((own := os.fstat(stream)).st_mode):
                alike = (file.path for file in files if file.size == own.st_size and not storage.is_remote(file.path))
                paths |= {path for path in alike if os.path.samestat(own, os.stat(path))}
    return paths


def _encode_listing(folder: str, files: Sequence[FileInfo]) -> bytes:
    listing = "".join(f"{file.path[len(folder) :]}\0{file.size}\0{file.modified}\0" for file in files)
    return listing.encode(errors="surrogatepass")


def _listed_files(listing: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Return the name, size and time of each file in a listing."""
    fields = listing.split(b"\0")[:-1]
    return zip(fields[0::3], fields[1::3], fields[2::3], strict=True)
