"""Listing a large folder or many archives, as far as the read budget allows."""

import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from recordmill.pipeline.draft.split_names import split_in_name
from recordmill.transforms.storage import globs, read_budget, storage
from recordmill.transforms.storage.archives import members

T = TypeVar("T")

MANY_FILES = 10_000
"""The most files taken from one folder. A longer listing is sampled."""
_MAX_FILES, _MAX_ENTRIES, _FOLDER_COST = 50_000, 400_000, 10
_MAX_ARCHIVES, _ARCHIVE_BYTES = 50, 16 << 20


@dataclass
class Listing:
    """The files found below a folder."""

    names: list[str] = field(default_factory=list)
    """The paths relative to the folder, sorted."""
    whole: bool = True
    """Whether the listing is complete."""


def list_below(folder: str, pattern: str = "**") -> Listing:
    """Return the files that a glob matches below a local folder. Under a read budget, the listing may be cut short.

    The folders of each split have a separate allowance, so that a large split does not hide the others.
    """
    found, visited = Listing(), set()
    entries, files = Counter[str | None](), Counter[str | None]()
    bounded, matches = read_budget.current() is not None, globs.matcher(pattern)
    waiting = [""]
    while waiting:
        below = waiting.pop()
        split = split_in_name(below)
        if bounded and (entries[split] > _MAX_ENTRIES or files[split] > _MAX_FILES):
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
                    if bounded and (len(found.names) - before >= MANY_FILES or entries[split] > _MAX_ENTRIES):
                        found.whole = False
                        break
                    if _safe_test(entry.is_dir):
                        if may_hold(entry.name):
                            folders.append(f"{below}{entry.name}/")
                    elif matches(below + entry.name) and _safe_test(entry.is_file):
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


def _safe_test(test: Callable[[], bool]) -> bool:
    """Call `is_dir` or `is_file`. An entry that cannot be examined, such as a loop of links, is neither."""
    try:
        return test()
    except OSError:
        return False


def _folder_test(pattern: str, depth: int) -> Callable[[str], bool]:
    """Return a test of whether a folder with a given name, `depth` levels down, can hold a match of `pattern`."""
    components = pattern.split("/")
    if "**" in components[: depth + 1]:
        return globs.matcher("*")
    return globs.matcher(components[depth]) if depth < len(components) - 1 else lambda _: False


def take_evenly(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` items, evenly spaced through a list."""
    return items[:: -(-len(items) // count) or 1]


def first_archives(paths: Sequence[str]) -> Sequence[str]:
    """Return the archives to open. Under a read budget, those are the first, and more while they are small."""
    if read_budget.current() is None:
        return paths
    sizes = itertools.accumulate(file.size if (file := storage.info(path)) else 0 for path in paths[:_MAX_ARCHIVES])
    chosen = paths[: max(sum(size <= _ARCHIVE_BYTES for size in sizes), 1)]
    for count, path in enumerate(chosen, 1):
        if not members.is_fully_listed(path):
            return chosen[:count]
    return chosen
