"""A source's `path` is turned into its files here."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.base import listed
from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.dataset.outputs import without_outputs
from recordmill.transforms.read.last import last_paths
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.rows.batch import MAX_FILES
from recordmill.transforms.storage import globs, storage
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.signatures import NEEDS_MEMBERS
from recordmill.transforms.storage.storage import FileInfo

ALIGNED = "{column}"


@dataclass(slots=True)
class _Match:
    file: FileInfo
    name: str
    below: int
    archive: FileInfo | None = None


def list_files(options: Any, folder: str, first_index: int = 0, dataset: str | None = None) -> list[InputFile]:
    """Return the files of a source, split by split, in sorted order. A file that two patterns match is read once.

    Wildcards skip the files of `dataset`, which is the folder that the build writes to.
    """
    files: list[InputFile] = []
    by_split = options.path.values() if isinstance(options.path, dict) else [options.path]
    for split, patterns in enumerate(by_split):
        found = {
            group[0].file.path: group
            for pattern in listed(patterns)
            for group in _match_aligned(options, folder, pattern, dataset)
        }
        if options.last:
            found = {path: found[path] for path in last_paths(found, options.last)}
        if shared := next((file for file in files if file.path in found), None):
            names = list(options.path)
            raise SpecError(f"{shared.name} is in both the splits {names[shared.split]} and {names[split]}")
        files += [
            _input_file(found[path], index, split) for index, path in enumerate(sorted(found), first_index + len(files))
        ]
    if first_index + len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} input files are more than the limit of {MAX_FILES:,}")
    return files


def reached_twice(files: Sequence[InputFile]) -> str | None:
    """Return a warning if links make several of a source's paths lead to one file."""
    alike: dict[tuple[int, str], list[InputFile]] = {}
    for file in files:
        alike.setdefault((file.size, file.modified), []).append(file)
    pairs = []
    for group in (group for group in alike.values() if len(group) > 1):
        firsts: dict[tuple[int, int, str], InputFile] = {}
        for file in group:
            stored, member = members.split(file.path) or (file.path, "")
            if not storage.is_remote(stored) and os.path.exists(stored):
                status = os.stat(stored)
                first = firsts.setdefault((status.st_dev, status.st_ino, member), file)
                if first is not file:
                    pairs.append((first, file))
    if not pairs:
        return None
    first, second = next((pair for pair in pairs if pair[0].split != pair[1].split), pairs[0])
    where = " and are in two splits" if first.split != second.split else ""
    more = f"; {len(pairs):,} paths repeat another in this way" if len(pairs) > 1 else ""
    warning = f"{first.name} and {second.name} are links to one file, so its rows are read twice{where}{more}"
    return warning.encode(errors="replace").decode()


def _input_file(group: Sequence[_Match], index: int, split: int) -> InputFile:
    first, file = group[0], group[0].file
    aligned = tuple(match.file for match in group) if len(group) > 1 else ()
    archives = tuple(match.archive for match in group if match.archive) if first.archive else ()
    return InputFile(
        file.path,
        file.size,
        file.modified,
        index,
        first.name,
        split,
        aligned,
        first.below,
        archives,
        encoded=file.encoded,
    )


def _match_aligned(options: Any, folder: str, pattern: str, dataset: str | None) -> Iterator[tuple[_Match, ...]]:
    """Yield each match alone, or each set of line-aligned files."""
    columns = options.columns if options.format == "lines" else None
    inside = options.members or ""
    if options.format == "lines" and (ALIGNED in pattern + inside) != bool(columns) and len(columns or [0, 0]) > 1:
        raise SpecError(f"line-aligned files take both {ALIGNED} in the path and `columns`")
    patterns = [(pattern.replace(ALIGNED, name), inside.replace(ALIGNED, name)) for name in columns or [ALIGNED]]
    if inside:
        matches = [_match_members(folder, outer, inner, dataset) for outer, inner in patterns]
    else:
        matches = [_match_files(folder, outer, dataset) for outer, _ in patterns]
    if options.format not in ("files", "npz"):  # An npz file is a zip archive, and `files` opens nothing.
        _refuse_archives(matches[0])
    if len({len(found) for found in matches}) > 1:
        counts = ", ".join(
            f"{members.SEPARATOR.join(filter(None, each))} matches {len(found)}"
            for each, found in zip(patterns, matches, strict=True)
        )
        raise InputError(f"line-aligned files must come in sets, but {counts}")
    names = re.compile("|".join(map(re.escape, sorted(columns or [ALIGNED], key=len, reverse=True))))
    for group in zip(*matches, strict=True):
        if len(group) > 1 and len({names.sub("", match.file.path) for match in group}) > 1:
            raise InputError(
                f"line-aligned files must come in sets, but {group[0].file.path} would go with {group[-1].file.path}"
            )
        yield group


def _refuse_archives(matches: Sequence[_Match]) -> None:
    for match in matches:
        if members.is_archive(match.name):
            advice = "one inside another is not opened, so unpack the outer one" if match.archive else NEEDS_MEMBERS
            raise InputError(f"{match.name} is an archive; {advice}")


def _match_members(folder: str, pattern: str, inside: str, dataset: str | None) -> list[_Match]:
    matches, wanted = [], globs.matcher(inside)
    archives = _match_files(folder, pattern, dataset)
    for archive in archives:
        path = archive.file.path
        if not members.is_archive(path):
            suffixes = ", ".join(members.SUFFIXES)
            raise InputError(f"`members` is for archives, but {archive.name} ends in none of {suffixes}")
        below = archive.below
        if path == storage.resolve(folder, pattern):  # The wildcards begin inside the archive.
            below = len(path + members.SEPARATOR + globs.fixed_folder(inside).removeprefix("./").lstrip("/"))
        for file in members.matching(archive.file, wanted):
            matches.append(_Match(file, archive.name + file.path[len(path) :], below, archive.file))
    if not matches:
        names = members.names_in(archives[0].file.path)
        held = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        raise InputError(
            f"no member of {pattern} matches {inside}; {archives[0].name} holds {held or 'no file'}, "
            "and `**/` stands for any folders"
        )
    return matches


def _match_files(folder: str, pattern: str, dataset: str | None) -> list[_Match]:
    files = _match(folder, pattern, dataset)
    below = len(storage.fixed_folder(folder, pattern))
    if storage.is_remote(pattern) or os.path.isabs(os.path.expanduser(pattern.removeprefix("file://"))):
        return [_Match(file, file.path, below) for file in files]
    return [_Match(file, _relative(file.path, folder), below) for file in files]


def _match(folder: str, pattern: str, dataset: str | None) -> list[FileInfo]:
    full = storage.resolve(folder, pattern)
    try:
        matches = storage.match(folder, pattern)
    except OSError as error:
        raise InputError(f"cannot list {full}: {error.strerror or error}") from None
    if found := without_outputs(matches, full, dataset):
        return found
    if matches:
        raise InputError(f"{pattern} matches only files of the dataset that is being built, such as {matches[0].path}")
    if storage.exists(full):
        raise InputError(f"{full} is not a regular file; for the files in a folder, write {pattern.rstrip('/')}/*")
    if (member := members.split(pattern)) and re.search(r"[*?[]", pattern):
        raise InputError(
            f"no file matches {pattern}; wildcards do not reach into an archive from `path`, so write "
            f"`path: {json.dumps(member[0])}` and `members: {json.dumps(member[1])}`"
        )
    raise InputError(f"no file matches {pattern}" + (f" (looked for {full})" if full != pattern else ""))


def _relative(path: str, folder: str) -> str:
    prefix = folder.rstrip("/") + "/"
    return path.removeprefix(prefix) if path.startswith(prefix) else posixpath.relpath(path, folder)
