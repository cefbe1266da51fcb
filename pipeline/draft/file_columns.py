"""Drafting for columns that name local images, audio or arrays: finding the files, and suggesting `load` steps."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recordmill.pipeline.draft import folders, masks
from recordmill.pipeline.draft.document import Draft, Entry, to_dict, unique_name
from recordmill.pipeline.draft.listing import take_evenly
from recordmill.pipeline.draft.profiles import Profile
from recordmill.schemas.base import as_list
from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import storage

_PROBED = 20
_MAX_ENTRIES = 1000
"""How many entries of the table's folder are searched for subfolders."""


@dataclass(frozen=True)
class SearchFolders:
    """Where to look for the files that a table names."""

    table: str
    """The path of the table's first file."""
    spec_folder: str

    @cached_property
    def roots(self) -> list[str]:
        """The local folders that relative names may start from, the likeliest first."""
        if storage.is_remote(self.table):
            return [self.spec_folder]
        beside, below = os.path.dirname(self.table), []
        with suppress(OSError), os.scandir(beside) as entries:
            below = sorted(each.path for each in itertools.islice(entries, _MAX_ENTRIES) if each.is_dir())
        return [beside, self.spec_folder, os.path.dirname(beside), *below]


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
    root = max(search.roots, key=lambda root: len(_existing(root, of_kind)))
    paths = _existing(root, of_kind)
    if 2 * len(paths) <= len(names):
        return False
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
    if len(paths) < len(of_kind):
        comment = "some files are missing; to keep their rows, add `optional: true` here and to the feature"
    draft.steps.append(Entry(None, {"load": options}, comment, hint=True))
    draft.features.append(Entry(to, feature if len(feature) > 1 else feature.get("type", feature), hint=True))
    return True


def _existing(root: str, names: Sequence[str]) -> list[str]:
    return [path for name in names if os.path.isfile(path := os.path.join(root, name))]


def _root_options(draft: Draft, root: str, names: Sequence[str], search: SearchFolders) -> dict[str, Any]:
    """Return the `root` and `confine` that let a step read some names. `root` is relative if the source's path is."""
    paths = [os.path.normpath(os.path.join(root, name)) for name in names]
    common = os.path.commonpath([root, *paths])
    if common != root and all(map(os.path.isabs, names)):
        root = common = os.path.commonpath([os.path.dirname(path) for path in paths])
    options: dict[str, Any] = {} if common == root else {"confine": False}
    source = as_list(to_dict(draft.source)["path"])[0]
    if os.path.isabs(source) or storage.is_remote(source) or os.path.isabs(names[0]):
        return {"root": root, **options}
    relative = os.path.relpath(root, search.spec_folder)
    return options if relative == "." else {"root": f"./{relative}" if relative[0] == "~" else relative, **options}
