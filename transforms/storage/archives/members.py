"""A member's path is turned into its content here. A process keeps the archives that it has opened lately."""

import errno
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import glance, plain
from recordmill.transforms.storage.archives.archive import Archive
from recordmill.transforms.storage.compression import codec_of, decompressed, head_of
from recordmill.transforms.storage.plain import FileInfo
from recordmill.transforms.storage.signatures import is_tar, unreadable_kind

SEPARATOR = "!/"
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
KEPT_OPEN = 8
"""How many archives stay open, besides those that a task holds."""

_MEMBER_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})){SEPARATOR}(.+)", re.IGNORECASE | re.DOTALL)
_TRUSTED_SECONDS = 1
"""For so long after a store was asked about an archive, it is taken not to have changed."""


@dataclass(eq=False)
class Handle:
    """An archive that has been opened stays open for as long as its handle is referred to."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    archive: Archive | None = None
    checked: float = 0


_lock = threading.Lock()
_handles: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()
_recent: dict[str, Handle] = {}


def is_archive(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def stored_path(path: str) -> str:
    """Return the path of the file that holds a path's content: a member's archive, or else the path itself."""
    member = split(path)
    return member[0] if member else path


def split(path: str) -> tuple[str, str] | None:
    """Return the archive and the name in a member's path, or None for any other path."""
    found = _MEMBER_PATH.fullmatch(path) if SEPARATOR in path else None
    return (found[1], found[2]) if found else None


def in_zip(path: str) -> bool:
    """Return whether a path is that of a zip archive's member, which is best read from start to end."""
    parts = split(path)
    return parts is not None and parts[0].lower().endswith(".zip")


def _handle_of(path: str) -> Handle:
    if looking := glance.current():
        return looking.archives.setdefault(path, Handle())
    with _lock:
        handle = _recent.pop(path, None) or _handles.setdefault(path, Handle())
        _recent[path] = handle
        if len(_recent) > KEPT_OPEN:
            del _recent[next(iter(_recent))]
    return handle


@contextmanager
def holding(paths: Iterable[str]) -> Iterator[None]:
    """Keep these archives open while the block runs, once anything has opened them."""
    handles = [_handle_of(path) for path in paths]
    yield
    handles.clear()


def close_all() -> None:
    """Free the temporary files and the indexes of the archives that no task holds."""
    with _lock:
        _recent.clear()


def matching(file: FileInfo, wanted: Callable[[str], bool]) -> list[FileInfo]:
    """Return an archive's members whose names are wanted, sorted. Each has the archive's time."""
    handle = _handle_of(file.path)
    with handle.lock:
        archive = handle.archive
        if archive is None or archive.file != file:
            archive = _scan(file, wanted)
        elif not all(archive.is_at_hand(member) for name, member in archive.members.items() if wanted(name)):
            kept = {name for name, member in archive.members.items() if archive.is_at_hand(member)}
            archive = _scan(file, lambda name: name in kept or wanted(name))
        handle.archive, handle.checked = archive, time.monotonic()
    found = []
    for name in sorted(filter(wanted, archive.members)):
        path, member = file.path + SEPARATOR + name, archive.members[name]
        if member.problem:
            raise InputError(f"{path} {member.problem}")
        found.append(FileInfo(path, member.size, file.modified))
    return found


def names_in(path: str) -> list[str]:
    """Return the names of all an archive's members, in its own order."""
    archive = _opened(path, None)
    return list(archive.members) if archive else []


def is_listed_whole(path: str) -> bool:
    """Return whether `names_in` gives all an archive's members, as it does outside a glance."""
    archive = _opened(path, None)
    return archive is None or archive.is_whole


def info(path: str, name: str) -> FileInfo | None:
    archive = _opened(path, name)
    if archive is None or name not in archive.members:
        return None
    return FileInfo(path + SEPARATOR + name, archive.members[name].size, archive.file.modified)


def open_read(path: str, name: str) -> BinaryIO:
    archive = _opened(path, name)
    if archive is None or name not in archive.members:
        raise FileNotFoundError(errno.ENOENT, "No such archive or member", path + SEPARATOR + name)
    member = archive.members[name]
    if member.problem:
        raise OSError(errno.EIO, f"it {member.problem}", path + SEPARATOR + name)
    return archive.open(member)


def _opened(path: str, name: str | None) -> Archive | None:
    """Return an archive as it is now, with the named member at hand, or None if there is no such file."""
    handle = _handle_of(path)
    with handle.lock:
        archive = handle.archive
        if archive and plain.is_remote(path) and time.monotonic() < handle.checked + _TRUSTED_SECONDS:
            file: FileInfo | None = archive.file
        else:
            file, handle.checked = plain.info(path), time.monotonic()
        if file is None:
            return None
        member = archive.members.get(name) if archive and name else None
        if archive is None or archive.file != file or (member and not archive.is_at_hand(member)):
            handle.archive = _scan(file, lambda _: name is not None)
        return handle.archive


def _scan(file: FileInfo, wanted: Callable[[str], bool]) -> Archive:
    """Open an archive by what it holds, since browsers unpack a .tar.gz and keep its name."""
    from recordmill.transforms.storage.archives.tars import TarArchive, TarHead
    from recordmill.transforms.storage.archives.zips import ZipArchive

    try:
        with ExitStack() as stack:
            stream = stack.enter_context(plain.open_read(file.path))
            head = head_of(stream)
            if kind := unreadable_kind(head):
                raise InputError(f"{file.path} is {kind}")
            codec = None if is_tar(head) else codec_of(head)
            if not (codec or is_tar(head)) and (head.startswith(b"PK") or file.path.lower().endswith(".zip")):
                return ZipArchive(file, stream)
            content, is_streamed = decompressed(stream, codec) if codec else stream, bool(codec) or file.encoded
            if glance.current() is None:
                return TarArchive(file, content, wanted, is_streamed=is_streamed)
            archive = TarHead(file, content, codec, is_streamed=is_streamed)
            weakref.finalize(archive, stack.pop_all().close)
            return archive
    except OSError as error:
        if error.errno is None:
            raise InputError(f"{file.path} is not a tar or zip archive, or is truncated or damaged ({error})") from None
        raise InputError(f"cannot read {file.path}: {error.strerror}") from None
