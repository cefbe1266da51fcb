"""A draft's splits: a `path` for each where globs can tell them apart, and otherwise a column from `_path`."""

import glob
import re
from collections.abc import Sequence

from recordmill.pipeline.draft.split_names import PATTERNS, Division
from recordmill.pipeline.draft.writing import Draft, Entry, settings, unused
from recordmill.schemas.base import listed
from recordmill.transforms.storage import globs

_MOST_GLOBS = 10


def add_splits(draft: Draft, division: Division, below: Sequence[str]) -> None:
    """`below` has the draft's patterns without their fixed folder, if the division lists all that they match."""
    draft.is_split = True
    draft.notes.append("The splits follow the names of the folders and files.")
    if "other" in division.splits:
        draft.notes.append("Files whose names tell no split are in the split `other`.")
    if by_split := _globs(division, below, shorten=True) or _globs(division, below, shorten=False):
        at, entry = next((at, entry) for at, entry in enumerate(draft.source) if entry.key == "path")
        fixed = listed(entry.value)[0].removesuffix(below[0])
        paths = {split: [fixed + each for each in found] for split, found in by_split.items()}
        paths_or_path = {split: found if found[1:] else found[0] for split, found in paths.items()}
        draft.source[at] = Entry("path", paths_or_path, entry.comment, block=True)
        return
    column = unused("split", {name.casefold() for name in settings([*draft.features, *draft.feature_lists])})
    cases = (
        f"WHEN regexp_matches(split_part(_path, '/', {level + 1}), '{PATTERNS[split]}') THEN '{split}'"
        for level, split in division.rules
    )
    draft.steps.insert(0, Entry(None, {"derive": {column: f"CASE {' '.join(cases)} ELSE '{division.rest}' END"}}))
    draft.splits += [Entry("column", column), Entry("names", division.splits)]


def _globs(division: Division, below: Sequence[str], *, shorten: bool) -> dict[str, list[str]] | None:
    """Return a few globs for each split that match exactly its files, if there are such."""
    if not below or any("**" in pattern for pattern in below):
        return None
    tests = {pattern: globs.matcher(pattern) for pattern in below}
    found: dict[str, dict[str, None]] = {split: {} for split in division.splits}
    decided = {path: division.decide(path) for path in division.paths}
    for path, (level, split) in decided.items():
        parts = next((pattern for pattern, test in tests.items() if test(path)), glob.escape(path)).split("/")
        name = glob.escape(path.split("/")[level])
        if shorten and level == len(parts) - 1 and re.fullmatch(r"\*[^*?[]*", parts[level]):
            name = re.sub(rf"\d.*(?={re.escape(parts[level][1:])}$)", "*", name)  # The numbers of shards.
        found[split]["/".join([*parts[:level], name, *parts[level + 1 :]])] = None
        if len(found[split]) > _MOST_GLOBS:
            return None
    matchers = [(split, globs.matcher(pattern)) for split in found for pattern in found[split]]
    if all({each for each, test in matchers if test(path)} == {split} for path, (_, split) in decided.items()):
        return {split: list(patterns) for split, patterns in found.items()}
    return None
