"""Grouping of input files into partitions, numbered so that no partition's output depends on the others.

Random order, masks and samples are derived from row positions, and a position includes its file's index. So a
partition's files are numbered from a hash of its relative path, not from their order in the listing. Two partitions
may then have equal positions, which is harmless because their rows never meet.
"""

import hashlib
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.input_files import revision_of
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.rows.batch import MAX_FILES
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.storage.archives import members

MAX_PARTITION_FILES = MAX_FILES // 4
"""The maximum number of files in one partition, and in all joined sources together."""
FIRST_JOINED_INDEX = MAX_FILES - MAX_PARTITION_FILES
"""The index of the joined sources' first file. The files of other partitions have lower indices."""


@dataclass(frozen=True)
class Partition:
    """A file, or the files of a folder. An archive counts as one file."""

    name: str
    files: tuple[InputFile, ...]
    input_indices: tuple[int, ...]
    """Each file's index in the build's listing of all inputs."""
    digest: str
    """A hash of the files' paths, sizes and modification times."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def split_into_partitions(files: Sequence[InputFile], spec: Spec) -> list[Partition]:
    """Group the files by `output.incremental`, in the order of each partition's first file."""
    by_folder = spec.output.incremental == "folder"
    groups: dict[tuple[int, str], list[InputFile]] = {}
    for file in files:
        path = file.stored[0].path
        groups.setdefault((file.source, posixpath.dirname(path) if by_folder else path), []).append(file)
    partitions = []
    for (source, path), group in groups.items():
        prefix = f"{list(spec.sources)[source]}: " if spec.sources else ""
        name = members.stored_path(group[0].name)
        name = (posixpath.dirname(name) or ".") if by_folder else name
        relative = path[group[0].below :] or posixpath.basename(path)
        first_index = int(digest_of(prefix + relative), 16) % (FIRST_JOINED_INDEX - MAX_PARTITION_FILES)
        partitions.append(_make_partition(prefix + name, group, first_index))
    return partitions


def joined_partition(inputs: Inputs) -> Partition:
    """Return the files of all the joined sources as one partition."""
    return _make_partition("the joined sources", inputs.all_files[len(inputs.files) :], FIRST_JOINED_INDEX)


def _make_partition(name: str, files: Sequence[InputFile], first_index: int) -> Partition:
    if len(files) > MAX_PARTITION_FILES:
        raise SpecError(
            f"{name} has {len(files):,} files, over the limit of {MAX_PARTITION_FILES:,}", ("output", "incremental")
        )
    numbered = tuple(replace(file, index=index) for index, file in enumerate(files, first_index))
    digest = digest_of([name, first_index, [file_identity(file) for file in files]])
    return Partition(name.encode(errors="replace").decode(), numbered, tuple(file.index for file in files), digest)


def file_identity(file: InputFile) -> list[object]:
    """Return a file's size and time, and every form of its path that rejects or the `_path` column can show."""
    stamps = [(each.path, each.size, revision_of(each)) for each in (*(file.aligned or (file,)), *file.archives)]
    return [file.name, file.below, file.split, stamps]


def digest_of(value: Any) -> str:
    """Return a hash of JSON-like data. Sets are sorted, and other objects are hashed by their `repr`."""
    text = json.dumps(value, default=lambda each: sorted(each) if isinstance(each, frozenset | set) else repr(each))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
