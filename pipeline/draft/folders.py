"""Folders: the pattern that matches their data, and the draft that makes a record of each file."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from recordmill.pipeline.draft.arrays import array_feature
from recordmill.pipeline.draft.formats import named_format, suffix_of
from recordmill.pipeline.draft.writing import Draft, Entry
from recordmill.schemas.errors import InputError
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.storage import storage

_LOADED = {
    "image": ".jpg .jpeg .png .gif .bmp .webp .tif .tiff .ppm .pgm .avif .jp2",
    "audio": ".wav .flac .ogg .mp3",
    "npy": ".npy",
}
_PROBED = 1000


def loaded_as(path: str) -> str | None:
    """How a `load` step reads a file, if its suffix tells."""
    suffix = posixpath.splitext(path)[1].lower()
    return next((kind for kind, suffixes in _LOADED.items() if suffix in suffixes.split()), None)


def folder_patterns(folder: str) -> tuple[list[str], bool]:
    """Patterns below a folder for its commonest kind of file, and whether each such file is one record."""
    files = storage.walk(folder, lambda name: name.startswith((".", "_")), follow_links=True)
    names = [file.path[len(folder) + 1 :] for file in files]
    if not names:
        raise InputError(f"there are no files in {folder}")
    kinds = {name: loaded_as(name) or named_format(name) or suffix_of(name) for name in names}
    kind = Counter(kinds.values()).most_common(1)[0][0]
    chosen = [name for name in names if kinds[name] == kind]
    depths = {name.count("/") for name in chosen}
    folders = "*/" * min(depths) if len(depths) == 1 else "**/"
    endings = sorted({_ending(name) for name in chosen})
    classes = len({posixpath.dirname(name) for name in chosen}) > 1 and kind == ".txt"
    return [f"{folders}*{ending}" for ending in endings], kind in _LOADED or classes


def add_loading(draft: Draft, paths: Sequence[str]) -> None:
    """The steps and features for a `files` source. Where the files lie in several folders, those are the labels."""
    kind = loaded_as(paths[0]) or "bytes"
    column = {"npy": "array", "bytes": "content"}.get(kind, kind)
    if len({posixpath.basename(posixpath.dirname(path)) for path in paths}) > 1:
        draft.vocabularies.append(Entry("classes", {}, "the folders' names, numbered in alphabetical order"))
        draft.steps.append(Entry(None, {"lookup": {"from": "folder", "to": "label", "vocabulary": "classes"}}))
        draft.features.append(Entry("label", "int64"))
    comment = {"image": "to make them one size, add `resize: [224, 224]`", "audio": "to resample, add `sample_rate`"}
    options = {"from": "path", "to": column, "as": kind}
    if kind == "audio" and len(rates := _sample_rates(paths)) > 1:
        draft.steps.append(Entry(None, {"load": {**options, "sample_rate": max(rates)}}, "the files' rates differ"))
    else:
        draft.steps.append(Entry(None, {"load": options}, comment.get(kind, "")))
    if kind == "npy":
        draft.features.append(Entry(column, array_feature(paths[0])))
    elif kind == "audio":
        draft.features.append(Entry(column, {"type": "float32", "shape": [-1]}))
    else:
        draft.features.append(Entry(column, "bytes", "JPEG" if kind == "image" else ""))
    draft.features.append(Entry("name", "string"))


def _ending(name: str) -> str:
    """The suffixes that matter, as they are spelled."""
    name = posixpath.basename(name)
    suffix = suffix_of(name)
    ending = name[name.lower().rindex(suffix) :] if suffix else ""
    return f"{ending[: len(suffix)]}-*" if ending[len(suffix) :].startswith("-") else ending


def _sample_rates(paths: Sequence[str]) -> set[int]:
    """The rates of files from all over a list."""
    require_extra("audio", "audio")
    import soundfile

    rates = set()
    for path in paths[:: len(paths) // _PROBED + 1]:
        with storage.open_read(path) as file, suppress(soundfile.SoundFileError):
            rates.add(soundfile.info(file).samplerate)
    return rates
