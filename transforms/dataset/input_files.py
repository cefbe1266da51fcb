"""A build's input files: noticing that they changed, and keeping recordmill's own output out of them.

Changes are detected from listings (size and modification time). No input is read.
"""

import contextlib
import functools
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
"""The inode in `FileInfo.modified`. It is ignored during a build, since a mounted store renumbers its files."""
_OWN_NAME = re.compile(
    rf"/(?P<version>{versions.VERSION_NAME.pattern})(?:/|{re.escape(leases.SUFFIX)}$)"
    rf"|/(?:{versions.CURRENT}|{versions.ROLLBACKS})$"
)
_SHARD = re.compile(r"[^/]+\.(tf|array_)record-\d{5}-of-\d{5}(\.gz)?")


@dataclass(frozen=True)
class MediaFolder:
    """A snapshot of the folder that a `load` step reads from.

    The folder may hold millions of files, so only a digest of the listing is pickled for the workers. The listing
    itself is saved in the version's folder, and read back only when it is needed.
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
        """List a folder.

        Args:
            path: The folder.
            kind: The `as` option of the `load` step.
            holds_project: Whether it is the spec's own folder, whose logs and scripts are not inputs.
        """
        ignored = ignored_suffixes(kind, holds_project=holds_project)
        files = _list_media(path, ignored)
        ignored |= _redirected_output_files(files)
        listing = _encode_listing(path, [file for file in files if file.path not in ignored])
        return cls(path, ignored, hashlib.sha256(listing).hexdigest(), listing)

    def save(self, version_folder: str) -> None:
        if self.listing is not None:
            storage.write_bytes(self._listing_path(version_folder), self.listing)

    def check(self, version_folder: str) -> None:
        """Raise `InputError` if a file has changed or vanished since the folder was listed.

        New files are allowed, whatever their modification times. The next build picks them up.
        """
        now = _encode_listing(self.path, _list_media(self.path, self.ignored))
        if hashlib.sha256(now).hexdigest() == self.digest:
            return
        first = self._initial_listing(version_folder)
        first, now = (re.sub(_INODE.pattern.encode(), b"", listing) for listing in (first, now))
        if gone := set(_listed_files(first)).difference(_listed_files(now)):
            raise InputError(_changed_message(self.path + min(gone)[0].decode(errors="surrogatepass")))

    def stamps(self, version_folder: str) -> Iterator[tuple[str, str]]:
        """Yield the full path of each listed file, with its size and modification time as one string."""
        for name, size, time in _listed_files(self._initial_listing(version_folder)):
            yield self.path + name.decode(errors="surrogatepass"), f"{size.decode()} {time.decode()}"

    def _initial_listing(self, version_folder: str) -> bytes:
        listing = storage.read_if_present(self._listing_path(version_folder)) if self.listing is None else self.listing
        if listing is None:
            raise InputError(_changed_message(f"a file in {self.path}"))
        return listing

    def _listing_path(self, version_folder: str) -> str:
        return storage.join(version_folder, versions.WORK, f"media-{self.digest}")


@dataclass(frozen=True)
class InputSnapshot:
    """The input files and media folders as they were when a build started."""

    files: Sequence[FileInfo] = ()
    folders: Sequence[MediaFolder] = ()

    def save(self, version_folder: str) -> None:
        """Write the media listings to the version's folder, where `check` can find them on any worker."""
        for folder in self.folders:
            folder.save(version_folder)

    def check(self, version_folder: str) -> None:
        """Raise `InputError` if any input has changed or vanished."""
        files = [file for file in self.files if file.modified]  # The placeholder for in-memory rows has no time.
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
    """Return a string that changes when the file does. It is random if the server reports no time or ETag."""
    return secrets.token_hex() if not file.modified and storage.is_remote(file.path) else file.modified


def can_list(folder: str) -> bool:
    return not folder.startswith(("http://", "https://"))


def ignored_suffixes(kind: str, *, holds_project: bool) -> frozenset[str]:
    """Return the suffixes that a media listing leaves out. The arguments are those of `MediaFolder.of`."""
    if kind != "bytes":
        return _TEXT_SUFFIXES
    return _PROJECT_SUFFIXES if holds_project else frozenset()


def is_listed(path: str, folder: str, ignored: frozenset[str]) -> bool:
    """Return whether a media folder's listing includes `path`, or would if the file existed."""
    start = posixpath.join(folder, "")
    if not (path.startswith(start) and can_list(folder)) or posixpath.splitext(path)[1].lower() in ignored:
        return False
    return not any(name != "." and _is_skipped(name) for name in path[len(start) :].split("/"))


def _is_skipped(name: str) -> bool:
    """Return whether a name is hidden, is one of Python's own folders, or belongs to a nested dataset."""
    return (
        name.startswith(".")
        or name in (versions.CURRENT, versions.ROLLBACKS, "__pycache__", "site-packages")
        or versions.VERSION_NAME.fullmatch(name.removesuffix(leases.SUFFIX)) is not None
    )


def _list_media(folder: str, ignored: frozenset[str]) -> list[FileInfo]:
    files = storage.walk(folder, _is_skipped, follow_links=True) if can_list(folder) else []
    return [file for file in files if ignored.isdisjoint([file.path, posixpath.splitext(file.path)[1].lower()])]


def _redirected_output_files(files: Sequence[FileInfo]) -> set[str]:
    """Return the paths among `files` that this process's stdout or stderr is redirected to."""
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


def without_outputs(files: Sequence[FileInfo], pattern: str, dataset: str | None) -> list[FileInfo]:
    """Remove recordmill's own output from the matches of a glob, so that no build reads the previous one.

    A file stays if the pattern names it or its version explicitly. Otherwise the files of the dataset being built are
    removed. Another dataset's shards stay, and its metadata files stay only if the pattern matches nothing else.

    Args:
        files: The files that the pattern matched.
        pattern: The source's path, with its wildcards.
        dataset: The output folder, if there is one.
    """
    real_path = functools.cache(lambda path: path if storage.is_remote(path) else os.path.realpath(path))
    is_dataset = functools.cache(_is_dataset)
    inputs, metadata_files = [], []
    for file in files:
        found = _OWN_NAME.search(file.path)
        if found is None or file.path == pattern or (found["version"] and found["version"] in pattern):
            inputs.append(file)
        elif dataset is not None and real_path(file.path[: found.start()]) == real_path(dataset):
            continue
        elif _SHARD.fullmatch(file.path, found.end()) or not is_dataset(file.path[: found.start()]):
            inputs.append(file)
        else:
            metadata_files.append(file)
    return inputs or metadata_files


def _is_dataset(folder: str) -> bool:
    """Return whether a folder has a valid `CURRENT`. File names alone could mistake a user's files for a dataset."""
    pointer = storage.info(storage.join(folder, versions.CURRENT))
    if pointer is None or pointer.size > 100:
        return False
    content = storage.read_bytes(pointer.path).decode(errors="replace")
    return versions.VERSION_NAME.fullmatch(content.strip()) is not None
