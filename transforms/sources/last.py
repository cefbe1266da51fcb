"""`source.last` keeps a rolling window of the newest files or folders, which it knows by their sorted names."""

import posixpath
import re
from collections.abc import Iterable

from recordmill.schemas.sources import Last
from recordmill.transforms.storage.archives import members


def last_paths(paths: Iterable[str], last: Last) -> list[str]:
    """Return the paths in the window. Runs of digits sort by value, so day_9 comes before day_10."""
    by_unit: dict[str, list[str]] = {}
    for path in paths:
        file = members.stored_path(path)
        by_unit.setdefault(file if last.files else posixpath.join(posixpath.dirname(file), ""), []).append(path)
    units = sorted(by_unit, key=_by_numbers)
    return [path for unit in units[-(last.files or last.folders or 0) :] for path in by_unit[unit]]


def _by_numbers(path: str) -> list[str]:
    """Return a key that sorts as the text does, but for runs of digits, which go by their value."""
    return [re.sub("[0-9]+", lambda digits: digits[0].zfill(40), path), path]
