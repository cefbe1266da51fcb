"""Of very many files or archives, a draft looks at only some. They are chosen here."""

import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from recordmill.pipeline.draft.split_names import split_named
from recordmill.transforms.storage import glance, globs, storage
from recordmill.transforms.storage.archives import members

T = TypeVar("T")

MANY_FILES = 10_000
"""No more files than this are taken from one folder, and a list of more is sampled."""
_MOST_FILES, _MOST_ENTRIES, _FOLDER_COST = 50_000, 400_000, 10
_MOST_ARCHIVES, _ARCHIVE_BYTES = 50, 16 << 20


@dataclass
class Listing:
    names: list[str] = field(default_factory=list)
    """The paths below the folder, sorted."""
    whole: bool = True


def list_below(folder: str, pattern: str = "**") -> Listing:
    """Return the files that a glob matches below a local folder. A glance gives only those that are soon found.

    The folders of each split have an allowance of their own, so that a large one hides no other.
    """
    found, visited = Listing(), set()
    entries, files = Counter[str | None](), Counter[str | None]()
    bounded, matches = glance.current() is not None, globs.matcher(pattern)
    waiting = [""]
    while waiting:
        below = waiting.pop()
        split = split_named(below)
        if bounded and (entries[split] > _MOST_ENTRIES or files[split] > _MOST_FILES):
            found.whole = False
            continue
        try:
            status = os.stat(path := posixpath.join(folder, below))
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            folders, before, may_hold = [], len(found.names), _folder_test(pattern, below.count("/"))
            entries[split] += _FOLDER_COST
            with os.scandir(path) as scan:
                for entry in scan:
                    entries[split] += 1
                    if bounded and (len(found.names) - before >= MANY_FILES or entries[split] > _MOST_ENTRIES):
                        found.whole = False
                        break
                    if _is(entry.is_dir):
                        folders += [f"{below}{entry.name}/"] if may_hold(entry.name) else []
                    elif matches(below + entry.name) and _is(entry.is_file):
                        found.names.append(below + entry.name)
                    if len(folders) >= MANY_FILES and bounded:
                        found.whole = False
                        break
        except OSError:  # The source's own listing reports a folder that cannot be read.
            continue
        files[split] += len(found.names) - before
        waiting += sorted(folders, reverse=True)
    found.names.sort()
    return found


def _is(test: Callable[[], bool]) -> bool:
    """Return what a test of a folder's entry says. A loop of links is neither a file nor a folder."""
    try:
        return test()
    except OSError:
        return False


def _folder_test(pattern: str, depth: int) -> Callable[[str], bool]:
    """Return a test of whether a folder's name, below `depth` others, allows it to hold a match."""
    parts = pattern.split("/")
    if "**" in parts[: depth + 1]:
        return globs.matcher("*")
    return globs.matcher(parts[depth]) if depth < len(parts) - 1 else lambda _: False


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most so many items, from all over a list."""
    return items[:: -(-len(items) // count) or 1]


def first_archives(paths: Sequence[str]) -> Sequence[str]:
    """Return the archives to look into: in a glance, the first and as many more as are small."""
    if glance.current() is None:
        return paths
    sizes = itertools.accumulate(file.size if (file := storage.info(path)) else 0 for path in paths[:_MOST_ARCHIVES])
    chosen = paths[: max(sum(size <= _ARCHIVE_BYTES for size in sizes), 1)]
    for count, path in enumerate(chosen, 1):
        if not members.is_listed_whole(path):
            return chosen[:count]
    return chosen
