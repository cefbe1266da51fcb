"""Drafting for folders and archives: the glob for their data, columns from folder names, and `load` steps."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from recordmill.pipeline.draft import masks
from recordmill.pipeline.draft.document import Draft, Entry, format_names
from recordmill.pipeline.draft.formats import named_format, suffix_of
from recordmill.pipeline.draft.listing import Listing, list_below
from recordmill.pipeline.draft.numpy_files import array_feature
from recordmill.pipeline.draft.profiles import Path, Profile, TextProfile
from recordmill.pipeline.draft.split_names import is_split_word
from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.virtual_columns import folder_values
from recordmill.transforms.storage import globs, read_budget, storage
from recordmill.transforms.storage.archives import members

_SUFFIXES_BY_LOAD_KIND = {
    "image": ".jpg .jpeg .png .gif .bmp .webp .tif .tiff .ppm .pgm .avif .jp2",
    "audio": ".wav .flac .ogg .mp3",
    "npy": ".npy",
}
LOAD_COMMENTS = {
    "image": "to make them one size, add `resize: [224, 224]`",
    "mask": "these are palette PNGs; if they are pictures and not class numbers, write `as: image`",
    "audio": "to resample, add `sample_rate`",
}
_MAX_PROBED = 1000


def load_kind(path: str) -> str | None:
    """Return the `as` option with which a `load` step reads a file, or None if its suffix is unknown."""
    suffix = posixpath.splitext(path)[1].lower()
    return next((kind for kind, suffixes in _SUFFIXES_BY_LOAD_KIND.items() if suffix in suffixes.split()), None)


@dataclass(frozen=True)
class Selection:
    """The files of a folder or an archive that a draft reads."""

    patterns: list[str]
    file_is_record: bool = False
    """Whether each file is one record."""
    others: Sequence[str] = ()
    """The names of the files that are left out."""
    whole: bool = True
    """Whether the listing was complete."""

    @property
    def notes(self) -> list[str]:
        return [f"Left out, as files of another kind: {format_names(self.others)}."] if self.others else []


def select_files(folder: str) -> Selection:
    """Select the commonest kind of file below a folder or, if it holds photos and their masks, the masks."""
    if storage.is_remote(folder):
        found = Listing([file.path[len(folder) + 1 :] for file in storage.walk(folder, _is_skipped)])
    else:
        found = list_below(folder)
    folders, endings, file_is_record = _commonest_kind(folder, found)
    patterns = [f"{folders}*{ending}" for ending in sorted(endings)]
    if file_is_record and not storage.is_remote(folder) and (paired := masks.paired_patterns(folder, found.names)):
        return Selection([paired[0]], file_is_record, _unmatched(found.names, paired), found.whole)
    return Selection(patterns, file_is_record, _unmatched(found.names, patterns), found.whole)


def select_members(archive: str) -> Selection:
    """Select an archive's commonest kind of file, with a single pattern, since `members` takes only one."""
    names = [name for name in members.names_in(archive) if not any(map(_is_skipped, name.split("/")))]
    found = Listing(names, members.is_fully_listed(archive))
    folders, endings, file_is_record = _commonest_kind(archive, found)
    others = _unmatched(names, [f"{folders}*{ending}" for ending in endings])
    for ending in ("", _glob_for_endings(endings)) if len(endings) > 1 else endings:
        if _unmatched(names, [pattern := f"{folders}*{ending}"]) == others:
            return Selection([pattern], file_is_record, others, found.whole)
    raise InputError(
        f"no one glob matches just the members of {archive} that end in {format_names(list(endings))}; unpack it"
    )


def _glob_for_endings(endings: Collection[str]) -> str:
    """Return a glob that matches each of some endings, and few others: `.[jp][np]g` for `.jpg` and `.png`."""
    columns = ("".join(sorted(set(letters))) for letters in zip(*endings, strict=False))
    return "".join(f"[{each}]" if each[1:] else each for each in columns) + "*" * (len(set(map(len, endings))) > 1)


def _is_skipped(name: str) -> bool:
    return name.startswith(".") or globs.is_marker(name)


def _commonest_kind(root: str, found: Listing) -> tuple[str, Counter[str], bool]:
    """Find the commonest kind of file. Return a glob for its folders, its endings, and whether a file is one record."""
    names = found.names
    if not names:
        raise (
            InputError(f"there are no files in {root}")
            if found.whole
            else read_budget.BudgetExceeded("no file was soon found")
        )
    endings = list(map(_ending, names))
    kinds = {ending: _kind_of(f"file{ending.replace('*', '0-of-1')}") for ending in set(endings)}
    counts = Counter(kinds[ending] for ending in endings)
    # In a tie, a known format is more likely to be the data than the README beside it.
    kind = max(counts, key=lambda kind: (counts[kind], bool(kind) and not kind.startswith(".")))
    chosen = [(name, ending) for name, ending in zip(names, endings, strict=True) if kinds[ending] == kind]
    depths = {name.count("/") for name, _ in chosen}
    parents = {posixpath.dirname(name) for name, _ in chosen}
    # The first members of an archive may all belong to its first class.
    classes = {parent for parent in parents if not is_split_word(posixpath.basename(parent))}
    has_classes = len(classes) > 1 or (not found.whole and bool(classes - {""}) and len(chosen) >= _MAX_PROBED)
    file_is_record = kind in _SUFFIXES_BY_LOAD_KIND or (
        kind == ".txt" and has_classes and not any("=" in name for name in parents)
    )
    folders = "*/" * min(depths) if len(depths) == 1 and found.whole else "**/"
    return folders, Counter(ending for _, ending in chosen), file_is_record


def _kind_of(name: str) -> str:
    """Return a key that is equal for files of one kind. Suffixes such as .train and .test count as one kind."""
    suffix = suffix_of(name)
    return load_kind(name) or named_format(name) or (".train" if is_split_word(suffix[1:]) else suffix)


def _unmatched(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        names = list(itertools.filterfalse(globs.matcher(pattern), names))
    return list(names)


def folder_columns(draft: Draft, files: Sequence[InputFile], taken: Collection[Path]) -> dict[Path, Profile]:
    """Return a profile for each KEY of the KEY=VALUE folders that the path's wildcards match."""
    folders = {posixpath.dirname(file.path[file.below :]) for file in files}
    found = [folder_values(f"{folder}/") for folder in sorted(folders)]
    own = {path[0] for path in taken}
    profiles: dict[Path, Profile] = {}
    for key in dict.fromkeys(key for values in found for key in values if key not in own):
        if not all(key in values for values in found):
            draft.notes.append(f"Left out: {key!r}, since only some files lie in a folder that is named so.")
            continue
        texts = [(values[key] or "").encode(errors="replace") for values in found]
        profile = TextProfile()
        profile.add(pa.array(texts, STRING))
        if profile.markers or "," in profile.marks:
            profile.kinds.add("text")
        numeric = bool(profile.kinds) and "text" not in profile.kinds
        gaps = profile.present < len(found) if numeric else any(values[key] is None for values in found)
        profile.optional, profile.note = gaps, "from the folders' names"
        profiles[(key,)] = profile
    return profiles


def add_load_step(draft: Draft, paths: Sequence[str], unlabelled: Collection[str], *, more_folders: bool) -> None:
    """Add the steps and features for a `files` source. If the files are in several folders, those are the labels.

    Args:
        draft: The draft to extend.
        paths: The files.
        unlabelled: The folders that name splits, and not classes.
        more_folders: Whether files that were not listed may be in other folders.
    """
    kind = load_kind(paths[0]) or "bytes"
    classes = {posixpath.basename(posixpath.dirname(path)) for path in paths} - set(unlabelled)
    has_classes = len(classes) > (0 if more_folders else 1)
    if masks.are_masks(paths) and (masks.add_photo_steps(draft, paths) or not has_classes):
        kind = "mask"
    elif has_classes:
        _add_label(draft, sorted(unlabelled))
    column = {"npy": "array", "bytes": "content"}.get(kind, kind)
    options, comment = load_options(kind, paths)
    draft.steps.append(Entry(None, {"load": {"from": "path", "to": column, "as": kind, **options}}, comment))
    if kind in ("npy", "audio"):
        draft.features.append(Entry(column, loaded_feature(kind, paths[0])))
    else:
        draft.features.append(Entry(column, "bytes", "JPEG, or PNG for a lossless file" if kind == "image" else ""))
    draft.features.append(Entry("name", "string"))


def load_options(kind: str, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Return any further options that a `load` step with `as: kind` needs for these files, and the step's comment."""
    if kind == "audio" and len(rates := _sample_rates(paths)) > 1:
        return {"sample_rate": max(rates)}, "the files' rates differ"
    return {}, LOAD_COMMENTS.get(kind, "")


def loaded_feature(kind: str, path: str) -> dict[str, Any]:
    """Return the feature that holds what a `load` step with `as: kind` makes of a file."""
    if kind == "npy":
        return array_feature(path)
    return {"type": "float32", "shape": [-1]} if kind == "audio" else {"type": "bytes"}


def _add_label(draft: Draft, unlabelled: Sequence[str]) -> None:
    draft.vocabularies.append(Entry("classes", {}, "the folders' names, numbered in alphabetical order"))
    if unlabelled:
        names = ", ".join("'" + name.replace("'", "''") + "'" for name in unlabelled)
        sql = f"CASE WHEN folder NOT IN ({names}) THEN folder END"
        draft.steps.append(Entry(None, {"derive": {"folder": sql}}, "these files have no class"))
    draft.steps.append(Entry(None, {"lookup": {"from": "folder", "to": "label", "vocabulary": "classes"}}))
    draft.features.append(Entry("label", {"type": "int64", "optional": True} if unlabelled else "int64"))


def _ending(name: str) -> str:
    """Return a file's format suffix and any compression suffix, in their own case. Shard numbers become `-*`."""
    name = posixpath.basename(name)
    suffix = suffix_of(name)
    ending = name[name.lower().rindex(suffix) :] if suffix else ""
    return f"{ending[: len(suffix)]}-*" if ending[len(suffix) :].startswith("-") else ending


def _sample_rates(paths: Sequence[str]) -> set[int]:
    """Return the sample rates of audio files that are evenly spaced through a list."""
    require_extra("audio", "audio")
    import soundfile

    rates = set()
    for path in paths[:: len(paths) // _MAX_PROBED + 1]:
        with storage.open_read(path) as file, suppress(soundfile.SoundFileError):
            rates.add(soundfile.info(file).samplerate)
    return rates
