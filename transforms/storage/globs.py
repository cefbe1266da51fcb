"""A glob means the same on a disk, on a store and in an archive. Only the folders that it can match in are listed."""

import errno
import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import plain, stores
from recordmill.transforms.storage.plain import FileInfo

_ANY_FOLDERS = "**"
_WILDCARD = re.compile(r"[*?[]")
_MARKER = re.compile(
    r"_SUCCESS|_metadata|_common_metadata|_temporary|_spark_metadata|_(started|committed)_\d+|.*_\$folder\$"
)
"""What Hadoop and Spark leave beside their data."""
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")


def is_marker(name: str) -> bool:
    return _MARKER.fullmatch(name) is not None


def fixed_folder(pattern: str) -> str:
    """Return the folders of a pattern that come before its first wildcard, with their last slash."""
    return pattern[: _WILDCARD.split(pattern)[0].rfind("/") + 1]


def matcher(pattern: str) -> Callable[[str], bool]:
    """Return a test of relative paths. A real name such as `x[1].csv` matches itself too."""
    parts = _parts(pattern)
    return lambda path: path == pattern or _path_matches(parts, path.split("/"))


def files_below(folder: str, pattern: str) -> list[FileInfo]:
    """Return the files that a pattern matches, sorted. The folder's own name is no pattern."""
    parts = _parts(pattern)
    if not parts:
        return []
    found = _on_store(folder.rstrip("/"), parts) if plain.is_remote(folder) else _on_disk(folder, parts, ())
    return sorted({file.path: file for file in found if file}.values(), key=lambda file: file.path)


def _parts(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    return [*parts, "*"] if parts[-1:] == [_ANY_FOLDERS] else parts


@functools.lru_cache(256)
def _name_test(part: str) -> Callable[[str], bool]:
    """Return a test of single names. A wildcard skips markers and hidden names, unless it starts as they do."""
    if not _WILDCARD.search(part):
        return part.__eq__
    visible = "" if part.startswith(".") else r"(?!\.(?!\.\Z))"  # In an archive, `..` is a folder like any other.
    no_marker = "" if re.match(r"_[^*?[]", part) else rf"(?!(?:{_MARKER.pattern})\Z)"
    regex = re.compile(visible + no_marker + fnmatch.translate(part))
    return lambda name: regex.match(name) is not None


def _path_matches(parts: Sequence[str], names: Sequence[str]) -> bool:
    for index, part in enumerate(parts):
        if part == _ANY_FOLDERS:
            for start in range(index, len(names)):
                if _path_matches(parts[index + 1 :], names[start:]):
                    return True
                if not _name_test("*")(names[start]):
                    break
            return False
        if index == len(names) or not _name_test(part)(names[index]):
            return False
    return len(parts) == len(names)


def _on_store(root: str, parts: Sequence[str]) -> list[FileInfo | None]:
    """List one level at a time, until `**` calls for all that lies below."""
    folders = [root]
    for index, part in enumerate(parts):
        is_last, is_deep = index == len(parts) - 1, part == _ANY_FOLDERS
        if not _WILDCARD.search(part):
            folders = [f"{folder}/{part}" for folder in folders]
            continue
        listings = stores.for_each(functools.partial(stores.listing, deep=is_deep), folders)
        wanted = parts[index:] if is_deep else [part]
        found = [
            (url, details)
            for folder, listing in zip(folders, listings, strict=True)
            for url, details in listing.items()
            if _path_matches(wanted, url[len(folder) + 1 :].rstrip("/").split("/"))
        ]
        if is_last or is_deep:
            return [plain.remote_info(url, details) for url, details in found]
        folders = sorted({url.rstrip("/") for url, details in found if details["type"] != "file" or url.endswith("/")})
    return stores.for_each(plain.info, folders)


def _on_disk(folder: str, parts: Sequence[str], above: tuple[str, ...]) -> Iterator[FileInfo | None]:
    """Yield the matches in a folder. `above` has the real paths of the folders that `**` has come through."""
    part, rest = parts[0], parts[1:]
    if part == _ANY_FOLDERS:
        yield from _on_disk(folder, rest, above)
        above, rest = (*above, posixpath.join(os.path.realpath(folder), "")), parts
    names = filter(_name_test(part), _names_in(folder)) if _WILDCARD.search(part) else [part]
    for name in names:
        path = posixpath.join(folder, name)
        if not rest:
            yield checked_info(path)
        elif not os.path.isdir(path):
            if not _FILE_SUFFIX.search(name):  # Anything else may stand for a folder full of matches.
                checked_info(path)
        elif part != _ANY_FOLDERS or not _leads_back(path, above):
            yield from _on_disk(path, rest, above)


def _leads_back(path: str, above: Sequence[str]) -> bool:
    target = posixpath.join(os.path.realpath(path), "")
    return any(folder.startswith(target) for folder in above)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        if posixpath.basename(folder) == "lost+found":
            return []
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from None


def checked_info(path: str) -> FileInfo | None:
    """Return a local file's size and time, or None if no file has the name. A broken link is an `InputError`."""
    try:
        found = plain.info(path)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        found = None
    if found is None and os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a broken link to {os.readlink(path)}; mend it or remove it")
    return found
