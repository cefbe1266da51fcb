"""A source's `path` is turned into its files here."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from recordmill.schemas.base import listed
from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.dataset.outputs import without_outputs
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.rows.batch import MAX_FILES
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.storage import FileInfo

ALIGNED = "{column}"


def list_files(options: Any, folder: str, first_index: int = 0, dataset: str | None = None) -> list[InputFile]:
    """Return the files of a source, split by split, in sorted order. A file that two patterns match is read once.

    Wildcards skip the files of `dataset`, which is the folder that the build writes to.
    """
    files: list[InputFile] = []
    by_split = options.path.values() if isinstance(options.path, dict) else [options.path]
    for split, patterns in enumerate(by_split):
        found = {
            group[0].path: (name, group)
            for pattern in listed(patterns)
            for name, group in _match_aligned(options, folder, pattern, dataset)
        }
        if shared := next((file for file in files if file.path in found), None):
            names = list(options.path)
            raise SpecError(f"{shared.name} is in both the splits {names[shared.split]} and {names[split]}")
        for _, (name, group) in sorted(found.items()):
            path, size, modified = group[0].path, group[0].size, group[0].modified
            index = first_index + len(files)
            files.append(InputFile(path, size, modified, index, name, split, group if len(group) > 1 else ()))
    if first_index + len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} input files are more than the limit of {MAX_FILES:,}")
    return files


def _match_aligned(
    options: Any, folder: str, pattern: str, dataset: str | None
) -> Iterator[tuple[str, tuple[FileInfo, ...]]]:
    """Yield each match's name, with its file or its set of line-aligned files."""
    columns = options.columns if options.format == "lines" else None
    if options.format == "lines" and (ALIGNED in pattern) != bool(columns) and len(columns or [0, 0]) > 1:
        raise SpecError(f"line-aligned files take both {ALIGNED} in the path and `columns`")
    patterns = [pattern.replace(ALIGNED, column) for column in columns or ()] or [pattern]
    matches = [_match(folder, each, dataset) for each in patterns]
    if len({len(found) for found in matches}) > 1:
        counts = ", ".join(f"{each} matches {len(found)}" for each, found in zip(patterns, matches, strict=True))
        raise InputError(f"line-aligned files must come in sets, but {counts}")
    names = re.compile("|".join(map(re.escape, sorted(columns or [ALIGNED], key=len, reverse=True))))
    for group in zip(*matches, strict=True):
        if len(group) > 1 and len({names.sub("", file.path) for file in group}) > 1:
            raise InputError(
                f"line-aligned files must come in sets, but {group[0].path} would go with {group[-1].path}"
            )
        yield _spelled(group[0].path, folder, patterns[0]), group


def _match(folder: str, pattern: str, dataset: str | None) -> list[FileInfo]:
    full, matches = storage.resolve(folder, pattern), storage.match(folder, pattern)
    if found := without_outputs(matches, full, dataset):
        return found
    if matches:
        raise InputError(f"{pattern} matches only files of the dataset that is being built, such as {matches[0].path}")
    if storage.exists(full):
        raise InputError(f"{full} is not a regular file; for the files in a folder, write {pattern.rstrip('/')}/*")
    raise InputError(f"no file matches {pattern}" + (f" (looked for {full})" if full != pattern else ""))


def _spelled(path: str, folder: str, pattern: str) -> str:
    if storage.is_remote(pattern) or os.path.isabs(os.path.expanduser(pattern.removeprefix("file://"))):
        return path
    prefix = folder.rstrip("/") + "/"
    return path.removeprefix(prefix) if path.startswith(prefix) else posixpath.relpath(path, folder)
