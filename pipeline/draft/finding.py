"""A draft gets its `path` and `members` here, and the files that it is made from."""

import glob
import os
import posixpath
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from recordmill.pipeline.draft import extent, folders
from recordmill.pipeline.draft.sampling import LOCAL_FILES, source_spec
from recordmill.pipeline.draft.split_names import Division, divide, spelled_splits, split_named
from recordmill.pipeline.draft.writing import Draft, Entry
from recordmill.schemas.errors import InputError
from recordmill.transforms.sources.delta import refuse_delta_tables
from recordmill.transforms.sources.listing import list_files
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.storage import glance, storage
from recordmill.transforms.storage.archives import members

_UNSEEN = "Any others that `{}` does not match are left out without being named here; init --whole lists them all."


@dataclass(frozen=True)
class Found:
    folder: str
    """The spec's folder."""
    paths: list[str]
    """The draft's patterns or, where those match too much, the names of the files that are looked at."""
    files: list[InputFile]
    one_each: bool
    """Whether each file is one record."""
    whole: bool
    """Whether these are all the files."""
    more_folders: bool
    """Whether the files lie in folders, and some that were not seen may lie in others."""
    division: Division | None
    below: list[str]
    """The patterns without their fixed folder, if the division lists all that they match."""


def find_files(draft: Draft, target: str) -> Found:
    selected = _select(target)
    folder, patterns = _spelling(target, selected.patterns)
    draft.source.append(Entry("path", patterns if len(patterns) > 1 else patterns[0], _where(patterns[0])))
    draft.notes += selected.notes
    if not selected.whole:
        draft.warnings.append(f"Only some of the folder's files were listed. {_UNSEEN.format('path')}")
    fixed = storage.fixed_folder(folder, patterns[0])
    many = _many_matches(folder, patterns)
    some = [_spelled(fixed + name, folder, patterns[0]) for name in extent.spread(many.names, LOCAL_FILES)]
    below = [storage.resolve(folder, each)[len(fixed) :] for each in patterns if selected.whole and many.whole]
    paths, is_seen = some or patterns, selected.whole
    archives = [each.path for path in paths if members.is_archive(path) for each in storage.match(folder, path)]
    opened = extent.first_archives(archives)
    if archives:
        selected = folders.select_members(opened[0])
        draft.source.append(Entry("members", selected.patterns[0]))
        draft.notes += selected.notes
        is_seen = not some and len(opened) == len(archives) and members.is_listed_whole(opened[-1])
        if not is_seen:
            last = posixpath.basename(opened[-1])
            draft.warnings.append(
                f"Only the first members, up to some of {last}, were listed. {_UNSEEN.format('members')}"
            )
        if len(opened) < len(archives):
            paths = [_spelled(path, folder, patterns[0]) for path in opened]
    files = list_files(source_spec([*draft.source, Entry("path", paths)], "files").source, folder)
    if some and not archives:
        draft.notes.append(f"Of the many files, only {len(files):,} from all over the listing were looked at.")
        files = [replace(file, below=len(fixed)) for file in files]
    one_each = selected.one_each or folders.loaded_as(files[0].path) is not None
    names = many.names or [path[len(fixed) :] for path in archives or (file.path for file in files)]
    division = divide(names, one_each=one_each and not archives)
    if archives and not division:
        division, below = _divide_members(files, one_each=one_each, is_seen=is_seen), []
    in_folders = all("/" in (members.split(file.path) or [file.path[file.below :]])[-1] for file in files[:1])
    is_whole = is_seen and not some
    return Found(folder, paths, files, one_each, is_whole, in_folders and not is_whole, division, below)


def _divide_members(files: Sequence[InputFile], *, one_each: bool, is_seen: bool) -> Division | None:
    if is_seen:
        return divide([file.relative_path for file in files], one_each=one_each)
    own = split_named(posixpath.basename(files[0].stored[0].path))
    names = [file.path.partition(members.SEPARATOR)[2] for file in files]
    if any(found - {own, None} for found in spelled_splits(names, one_each=one_each).values()):
        raise glance.TooMuch("its first members are named after a split, and other splits may follow")
    return None


def _many_matches(folder: str, patterns: Sequence[str]) -> extent.Listing:
    """Return what local patterns are soon found to match below their folder, or nothing if that is only a little."""
    if glance.current() is None or storage.is_remote(patterns[0]) or members.split(patterns[0]):
        return extent.Listing()
    paths, is_whole = [], True
    for pattern in patterns:
        full, fixed = storage.resolve(folder, pattern), storage.fixed_folder(folder, pattern)
        if os.path.lexists(full):
            return extent.Listing()
        found = extent.list_below(fixed, full[len(fixed) :])
        paths += found.names
        is_whole &= found.whole
    if is_whole and len(paths) <= extent.MANY_FILES:
        return extent.Listing()
    if not paths:
        raise glance.TooMuch("no match was soon found among so many files")
    return extent.Listing(sorted(paths), is_whole)


def _spelled(path: str, folder: str, pattern: str) -> str:
    """Return a full path as absolute or as relative, as the pattern that matched it is."""
    return (
        path if storage.is_remote(path) or os.path.isabs(pattern) else os.path.join(".", os.path.relpath(path, folder))
    )


def _select(target: str) -> folders.Selection:
    full = storage.resolve(os.getcwd(), target)
    if storage.info(full) or not storage.exists(full):
        return folders.Selection([full])
    if not (storage.is_remote(full) or os.path.isdir(full)):
        raise InputError(f"{target} is not a regular file")
    refuse_delta_tables([storage.join(full, "*")])
    selected = folders.select_files(full)
    return replace(selected, patterns=[storage.join(full, pattern) for pattern in selected.patterns])


def _spelling(target: str, patterns: list[str]) -> tuple[str, list[str]]:
    """The spec's folder, and the paths as they work from there. Where that is not known, they are absolute."""
    here = os.getcwd()
    full = storage.resolve(here, target)
    if storage.is_remote(full):
        return here, patterns
    beside, relative = os.path.dirname(full), not os.path.isabs(os.path.expanduser(target))
    folder = next(filter(_holds_output, [beside, here] if relative else [beside]), None)
    if folder is None and not (relative and beside == here):
        return here, patterns
    paths = [os.path.relpath(pattern, folder or here) for pattern in patterns]
    return folder or here, [f"./{path}" if path.startswith("~") else path for path in paths]


def _holds_output(folder: str) -> bool:
    """Whether standard output is redirected to a YAML file in a folder."""
    with suppress(OSError, ValueError):
        output = os.fstat(sys.stdout.fileno())
        specs = glob.glob(os.path.join(glob.escape(folder), "*.y*ml"))
        return any(os.path.samestat(output, os.stat(path)) for path in specs)
    return False


def _where(path: str) -> str:
    if storage.is_remote(path):
        return ""
    return f"{'may also be ' * os.path.isabs(path)}relative to this spec's folder"
