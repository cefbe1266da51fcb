"""The splits that the names of folders and files spell, as in `train/cat/1.jpg` and `data/test-00000.parquet`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_WORDS = {"test": "test|testing|testb", "validation": "validation|valid|val|dev|eval|testa", "train": "train|training"}
"""Held-out splits come first, so that a path which spells several is never trained on."""
PATTERNS = {split: f"(?i)(^|[^a-z])({words})(set|data|images)?([^a-z]|$)" for split, words in _WORDS.items()}
"""Python and SQL read these alike."""
_SEARCHES = {split: re.compile(pattern).search for split, pattern in PATTERNS.items()}
_ORDER = ("train", "validation", "test", "other")


def split_named(name: str) -> str | None:
    """Return the split that one name spells."""
    return next((split for split, search in _SEARCHES.items() if search(name)), None)


def is_split_word(name: str) -> bool:
    return any(name.lower() in words.split("|") for words in _WORDS.values())


def spelled_splits(paths: Sequence[str], *, one_each: bool) -> dict[int, set[str | None]]:
    """Return what the names spell, for each depth at which they are about splits.

    Where each file is a record, names such as `test_tube` and `train` may be classes. Most of them must then spell a
    split, unless one is just a held-out split's word.
    """
    levels: dict[int, set[str]] = {}
    for path in paths:
        for level, name in enumerate(path.split("/")):
            levels.setdefault(level, set()).add(name)
    found, least_depth = {}, min((path.count("/") for path in paths), default=0)
    for level, names in levels.items():
        spelled = {name: split for name in names if (split := split_named(name))}
        is_plain = any(split != "train" and is_split_word(name) for name, split in spelled.items())
        if spelled and (not one_each or is_plain or 2 * len(spelled) > len(names)):
            found[level] = {spelled.get(name) for name in names} | ({None} if level > least_depth else set())
    return found


@dataclass(frozen=True)
class Division:
    """How relative paths divide into splits."""

    paths: Sequence[str]
    rules: list[tuple[int, str]]
    """A depth, and a split that names there spell. The first that fits decides."""
    rest: str
    """The split of the paths that spell none."""
    splits: list[str]

    def decide(self, path: str) -> tuple[int, str]:
        """Return the depth of the name that decides a path's split, and that split."""
        names = path.split("/")
        return _first_fit(self.rules, names) or (min(len(names) - 1, *(level for level, _ in self.rules)), self.rest)

    def folders(self) -> set[str]:
        """Return the names of the folders that stand for a split and hold files themselves."""
        found = ((names, _first_fit(self.rules, names)) for names in (path.split("/") for path in self.paths))
        return {names[-2] for names, fit in found if fit and fit[0] == len(names) - 2}


def divide(paths: Sequence[str], *, one_each: bool) -> Division | None:
    """Return the division that paths spell, if it holds some files out from others."""
    levels = {level: found for level, found in spelled_splits(paths, one_each=one_each).items() if len(found) > 1}
    rules = [(level, split) for split in _WORDS for level in sorted(levels) if split in levels[level]]
    if all(split == "train" for _, split in rules):
        return None
    found = {fit and fit[1] for fit in (_first_fit(rules, path.split("/")) for path in paths)}
    rest = "other" if None in found and "train" in found else "train"
    splits = [split for split in _ORDER if split in {each or rest for each in found}]
    return Division(paths, rules, rest if rest in splits else splits[0], splits) if splits[1:] else None


def _first_fit(rules: Sequence[tuple[int, str]], names: Sequence[str]) -> tuple[int, str] | None:
    return next(((at, split) for at, split in rules if at < len(names) and _SEARCHES[split](names[at])), None)
