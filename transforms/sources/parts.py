"""These types name input files and their parts. They need no kernel, which keeps an unchanged build quick."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from recordmill.schemas.urls import without_secrets
from recordmill.transforms.storage.storage import FileInfo

PATH_COLUMN, LINE_COLUMN = "_path", "_line"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class InputFile(FileInfo):
    index: int
    """Its place among the files of the whole spec, joined sources included."""
    name: str
    """The path as the spec spells it."""
    split: int = 0
    aligned: tuple[FileInfo, ...] = ()
    """For line-aligned files: one for each column, the first being this file."""
    below: int = 0
    """How much of the path is the glob's fixed folder."""
    archives: tuple[FileInfo, ...] = ()
    """For a member: its archive, and those of the files that are aligned with it."""
    source: int = 0
    """Which of the spec's `sources` it belongs to."""

    @property
    def relative_path(self) -> str:
        """Return the path below the glob's fixed folder, without a URL's query string."""
        return without_secrets(self.path)[len(without_secrets(self.path[: self.below])) :]

    @property
    def stored(self) -> tuple[FileInfo, ...]:
        """Return the files on a disk or a store that hold the content."""
        return self.archives or self.aligned or (FileInfo(self.path, self.size, self.modified, encoded=self.encoded),)


@dataclass(frozen=True)
class Part:
    """A part is a file, or its bytes from `start` to `end`. Line number `line` begins at `start`."""

    file: InputFile
    start: int = 0
    end: int | None = None
    line: int = 1
    stripe: int = 0
    stripes: int = 1
    """Of a file that cannot be cut, each of this many workers unpacks all, and takes the blocks of its `stripe`."""

    @property
    def size(self) -> int:
        return ((self.file.size if self.end is None else self.end) - self.start) // self.stripes


def folder_values(path: str) -> dict[str, str | None]:
    """Return the keys and values of a path's folders, with Hive's escapes undone. An inner folder wins."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, sign, value in pairs if key and sign}


def clashing_folder(name: str, file: InputFile) -> str:
    """Say that a column is in some files and comes from the folders of others, and how to build such data."""
    advice = "list the two kinds of files as separate `sources`"
    if name in folder_values(file.path[file.below :]):
        step = f"""derive: {{{name}: "regexp_extract(_path, '{name}=([^/]*)', 1)"}}"""
        advice = f"to take it from the folders alone, leave it out of `types` and start the steps with `{step}`"
    return f"{name!r} is a column of some files, and comes from the paths of the others; {advice}"


def file_at(files: Sequence[InputFile], index: int) -> InputFile:
    """Return the file with an index, among files in the order of theirs."""
    return files[bisect_left(files, index, key=lambda file: file.index)]
