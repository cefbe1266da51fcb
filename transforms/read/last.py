"""`source.last` keeps a rolling window of the newest files or folders, which it knows by their sorted names."""

import posixpath
import re
from collections.abc import Iterable

from recordmill.schemas.sources import Last
from recordmill.transforms.storage.archives import members


def last_paths(paths: Iterable[str], last: Last) -> tuple[list[str], str | None]:
    """Return the paths in the window, and a warning if numbers in their names would sort otherwise."""
    by_unit: dict[str, list[str]] = {}
    for path in paths:
        file = members.stored_path(path)
        by_unit.setdefault(file if last.files else posixpath.join(posixpath.dirname(file), ""), []).append(path)
    units = sorted(by_unit)
    kept = [path for unit in units[-(last.files or last.folders or 0) :] for path in by_unit[unit]]
    pairs = zip(units, sorted(units, key=_by_numbers), strict=True)
    if (clash := next(((early, late) for early, late in pairs if early != late), None)) is None:
        return kept, None
    start = posixpath.commonprefix(clash).rfind("/") + 1
    early, late = (name[start:].encode(errors="replace").decode() for name in clash)
    return kept, (
        f"`last` sorts names as text, so {early} comes before {late} and the window may not hold the newest data; "
        "pad the numbers in the names with zeros"
    )


def _by_numbers(path: str) -> list[str]:
    """Return a key that sorts as the text does, but for runs of digits, which go by their value."""
    return [re.sub("[0-9]+", lambda digits: digits[0].zfill(40), path), path]
