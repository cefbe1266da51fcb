"""Drafting for columns that name local images, audio or arrays: finding the files, and suggesting `load` steps."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recordmill.pipeline.draft import folders, masks
from recordmill.pipeline.draft.document import Draft, Entry, format_names, to_dict, unique_name
from recordmill.pipeline.draft.listing import take_evenly
from recordmill.pipeline.draft.profiles import Profile
from recordmill.schemas.base import as_list
from recordmill.schemas.errors import InputError, SpecError, excerpt
from recordmill.transforms.media.fetching import Fetcher
from recordmill.transforms.storage import storage

_PROBED = 20
_MAX_ENTRIES, _MAX_SUBFOLDERS = 100_000, 100
"""How many entries of the tables' folder are listed, and how many of its subfolders are searched."""


@dataclass(frozen=True)
class SearchFolders:
    """Where to look for the files that a table names."""

    tables: Sequence[str]
    """The paths of the table's files."""
    spec_folder: str

    @cached_property
    def roots(self) -> list[str]:
        """The local folders that relative names may start from, the likeliest first.

        A subfolder with only some of the tables is left out, since the other tables may use its names for other files.
        """
        if any(map(storage.is_remote, self.tables)):
            return [self.spec_folder]
        parents = {os.path.dirname(os.path.normpath(table)) for table in self.tables}
        beside, below = os.path.commonpath(list(parents)), []
        with suppress(OSError), os.scandir(beside) as entries:
            below = sorted(each.path for each in itertools.islice(entries, _MAX_ENTRIES) if each.is_dir())
        with_tables = {os.path.relpath(parent, beside).split(os.sep)[0] for parent in parents}
        below = [folder for folder in below if os.path.basename(folder) not in with_tables]
        return [beside, self.spec_folder, os.path.dirname(beside), *below[:_MAX_SUBFOLDERS]]

    def roots_of(self, column: str, names: Sequence[str], least: int) -> list[str]:
        """Return the folders that have at least `least` of a column's files, the likeliest first.

        Of those that have equally many, one that is named after the column or the table comes first. Folders that
        lead to the same files count as one.
        """
        roots: dict[tuple[str, ...], str] = {}
        for root in self.roots:
            if len(paths := _existing(root, names)) >= least:
                roots.setdefault(tuple(map(os.path.realpath, paths)), root)
        words = _words(column), _words(os.path.basename(self.tables[0]))

        def rank(paths: tuple[str, ...]) -> tuple[int, ...]:
            own = _words(os.path.basename(roots[paths]))
            return len(paths), *(len(own & each) for each in words)

        return [roots[paths] for paths in sorted(roots, key=rank, reverse=True)]


def _words(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", name.casefold())}


def add_load_hints(
    draft: Draft, texts: Mapping[str, tuple[Profile, bool]], search: SearchFolders, taken: set[str]
) -> list[str]:
    """Add a commented-out `load` step and feature for each column that names existing files. Return those columns.

    Args:
        draft: The draft to extend.
        texts: Each text column's profile, and whether any of its values are missing.
        search: Where to look for the files.
        taken: The names of the columns, in lower case.
    """
    columns = [name for name, (profile, gaps) in texts.items() if _add_hint(draft, name, profile, gaps, search, taken)]
    draft.note("To store the files that are named in {}, uncomment the `load` step and its feature.", columns)
    return columns


def _add_hint(draft: Draft, column: str, profile: Profile, gaps: bool, search: SearchFolders, taken: set[str]) -> bool:
    """Add the hint for one column if most of its sampled values name files of one kind, and return whether they do."""
    examples = list(dict.fromkeys(filter(None, profile.examples)))
    names = take_evenly(examples, _PROBED)
    kinds = [folders.load_kind(name) for name in names]
    kind = max(kinds, key=kinds.count, default=None)
    # Lists of waveforms or arrays fit no plain feature.
    if kind is None or (profile.lengths and kind != "image"):
        return False
    of_kind = [name for name in names if folders.load_kind(name) == kind]
    roots = search.roots_of(column, of_kind, least=len(names) // 2 + 1)
    if not roots:
        return False
    root, *other_roots = roots
    paths = _existing(root, of_kind)
    kind = "mask" if masks.are_masks(paths) else kind
    try:
        feature = folders.loaded_feature(kind, paths[0])
    except (InputError, OSError):  # An array that cannot be read.
        return False
    feature |= {"shape": [-1]} if profile.lengths else {}
    feature |= {"optional": True} if gaps or not all(profile.examples) else {}
    to = unique_name(f"{column}_data", taken)
    options = {"from": column, "to": to, "as": kind, **_root_options(draft, root, examples, search)}
    comment = folders.LOAD_COMMENTS.get(kind, "")
    with suppress(SpecError):  # Drafting a table needs no `audio` extra.
        further, comment = folders.load_options(kind, paths)
        options |= further
    subject = f"files that {excerpt(column)} names"
    if other_roots:
        others = format_names([os.path.basename(each) for each in other_roots])
        draft.notes.append(f"Check the `root` for {excerpt(column)}: files with the same names are also in {others}.")
    if "confine" in options:
        draft.notes.append(
            f"The {subject} lie outside `root`, or are links out of it. `confine: false` lets the table name any "
            "file, so use it only if you trust the table."
        )
    if len(paths) < len(of_kind):
        draft.notes.append(
            f"Some {subject} are missing. To keep their rows, add `optional: true` to the step and to its feature."
        )
    draft.steps.append(Entry(None, {"load": options}, comment, hint=True))
    draft.features.append(Entry(to, feature if len(feature) > 1 else feature.get("type", feature), hint=True))
    return True


def _existing(root: str, names: Sequence[str]) -> list[str]:
    return [path for name in names if os.path.isfile(path := os.path.join(root, name))]


def _root_options(draft: Draft, root: str, names: Sequence[str], search: SearchFolders) -> dict[str, Any]:
    """Return the `root` and `confine` that let a step read some names. `root` is relative if the source's path is.

    A few names that lead elsewhere do not turn `confine` off, since it is there to reject them.
    """
    paths = _existing(root, names)
    if all(map(os.path.isabs, names)) and not all(_is_within(path, root) for path in paths):
        common = os.path.commonpath([os.path.dirname(os.path.normpath(path)) for path in paths])
        root = root if common == os.sep else common  # A build lists every file below `root`.
    is_confined = 2 * sum(_is_within(path, root) for path in paths) > len(paths)
    options: dict[str, Any] = {} if is_confined else {"confine": False}
    source = as_list(to_dict(draft.source)["path"])[0]
    if os.path.isabs(source) or storage.is_remote(source) or os.path.isabs(names[0]):
        return {"root": root, **options}
    relative = os.path.relpath(root, search.spec_folder)
    return options if relative == "." else {"root": f"./{relative}" if relative[0] == "~" else relative, **options}


def _is_within(path: str, folder: str) -> bool:
    """Return whether `confine` lets a step with this folder as its `root` read a path."""
    return Fetcher(folder, limit=0).allows(path)
