"""Detecting the splits that paths name, as in `train/cat/1.jpg` and `data/test-00000.parquet`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_WORDS = {"test": "test|testing|testb", "validation": "validation|valid|val|dev|eval|testa", "train": "train|training"}
"""Held-out splits come first, so that a path that names several splits is never trained on."""
PATTERNS = {split: f"(?i)(^|[^a-z])({words})(set|data|images)?([^a-z]|$)" for split, words in _WORDS.items()}
"""A regular expression for each split, valid in both Python and SQL."""
_SEARCHES = {split: re.compile(pattern).search for split, pattern in PATTERNS.items()}
_ORDER = ("train", "validation", "test", "other")


def split_in_name(name: str) -> str | None:
    """Return the split that the name of one file or folder contains, if any."""
    return next((split for split, search in _SEARCHES.items() if search(name)), None)


def is_split_word(name: str) -> bool:
    """Return whether a name is exactly a word for a split, such as `dev`."""
    return any(name.lower() in words.split("|") for words in _WORDS.values())


def splits_by_depth(paths: Sequence[str], *, file_is_record: bool) -> dict[int, set[str | None]]:
    """Return the splits named at each depth of the paths, for the depths that name any. None stands for no split.

    If each file is one record, names such as `test_tube` and `train` may be classes. A depth then counts only if most
    of its names contain a split, or one of them is exactly the word for a held-out split.
    """
    levels: dict[int, set[str]] = {}
    for path in paths:
        for level, name in enumerate(path.split("/")):
            levels.setdefault(level, set()).add(name)
    found, least_depth = {}, min((path.count("/") for path in paths), default=0)
    for level, names in levels.items():
        spelled = {name: split for name in names if (split := split_in_name(name))}
        is_plain = any(split != "train" and is_split_word(name) for name, split in spelled.items())
        if spelled and (not file_is_record or is_plain or 2 * len(spelled) > len(names)):
            found[level] = {spelled.get(name) for name in names} | ({None} if level > least_depth else set())
    return found


@dataclass(frozen=True)
class PathSplits:
    """An assignment of relative paths to splits."""

    paths: Sequence[str]
    rules: list[tuple[int, str]]
    """Pairs of a depth and a split that a name at that depth may contain. The first match decides."""
    rest: str
    """The split of the paths that match no rule."""
    splits: list[str]

    def decide(self, path: str) -> tuple[int, str]:
        """Return the depth of the name that decides a path's split, and that split."""
        names = path.split("/")
        return _first_match(self.rules, names) or (min(len(names) - 1, *(level for level, _ in self.rules)), self.rest)

    def folders(self) -> set[str]:
        """Return the names of the folders that stand for a split and hold files themselves."""
        found = ((names, _first_match(self.rules, names)) for names in (path.split("/") for path in self.paths))
        return {names[-2] for names, fit in found if fit and fit[0] == len(names) - 2}


def find_path_splits(paths: Sequence[str], *, file_is_record: bool) -> PathSplits | None:
    """Return the splits that the paths name, or None unless there are several and one is held out."""
    levels = {
        level: found for level, found in splits_by_depth(paths, file_is_record=file_is_record).items() if len(found) > 1
    }
    rules = [(level, split) for split in _WORDS for level in sorted(levels) if split in levels[level]]
    if all(split == "train" for _, split in rules):
        return None
    found = {fit and fit[1] for fit in (_first_match(rules, path.split("/")) for path in paths)}
    rest = "other" if None in found and "train" in found else "train"
    splits = [split for split in _ORDER if split in {each or rest for each in found}]
    return PathSplits(paths, rules, rest if rest in splits else splits[0], splits) if splits[1:] else None


def _first_match(rules: Sequence[tuple[int, str]], names: Sequence[str]) -> tuple[int, str] | None:
    return next(((at, split) for at, split in rules if at < len(names) and _SEARCHES[split](names[at])), None)
