"""The input files are grouped into parts here, and numbered so that no part's rows know of any other part.

Shuffles, masks and samples are drawn from the rows' positions, and a position holds its file's index. Within a part
that index therefore counts on from a hash of the part's relative path. Two parts may then share positions, which does
no harm, since their rows never meet.
"""

import hashlib
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.watching import revision_of
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.rows.batch import MAX_FILES
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.storage.archives import members

MOST_FILES = MAX_FILES // 4
"""The most files in one part, and in all joined sources together."""
FIRST_JOINED = MAX_FILES - MOST_FILES


@dataclass(frozen=True)
class SourcePart:
    """A part is a file, or the files of a folder. An archive counts as one file."""

    name: str
    files: tuple[InputFile, ...]
    listed_as: tuple[int, ...]
    """The index that each file has among all the build's inputs."""
    digest: str
    """A hash of all that is known of the files without reading them."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def divide(files: Sequence[InputFile], spec: Spec) -> list[SourcePart]:
    """Return the parts of the sources, in the order of their first files."""
    by_folder = spec.output.incremental == "folder"
    groups: dict[tuple[int, str], list[InputFile]] = {}
    for file in files:
        path = file.stored[0].path
        groups.setdefault((file.source, posixpath.dirname(path) if by_folder else path), []).append(file)
    parts = []
    for (source, path), group in groups.items():
        prefix = f"{list(spec.sources)[source]}: " if spec.sources else ""
        name = members.stored_path(group[0].name)
        name = (posixpath.dirname(name) or ".") if by_folder else name
        relative = path[group[0].below :] or posixpath.basename(path)
        first_index = int(digest_of(prefix + relative), 16) % (FIRST_JOINED - MOST_FILES)
        parts.append(_numbered_part(prefix + name, group, first_index))
    return parts


def joined_part(inputs: Inputs) -> SourcePart:
    """Return the files of all the joined sources as one part."""
    return _numbered_part("the joined sources", inputs.all_files[len(inputs.files) :], FIRST_JOINED)


def _numbered_part(name: str, files: Sequence[InputFile], first_index: int) -> SourcePart:
    if len(files) > MOST_FILES:
        raise SpecError(f"{name} has {len(files):,} files, over the limit of {MOST_FILES:,}", ("output", "incremental"))
    numbered = tuple(replace(file, index=index) for index, file in enumerate(files, first_index))
    digest = digest_of([name, first_index, [identity_of(file) for file in files]])
    return SourcePart(name.encode(errors="replace").decode(), numbered, tuple(file.index for file in files), digest)


def identity_of(file: InputFile) -> list[object]:
    """Return a file's place, size and time, and its spellings, which rejects and the `_path` column show."""
    stamps = [(each.path, each.size, revision_of(each)) for each in (*(file.aligned or (file,)), *file.archives)]
    return [file.name, file.below, file.split, stamps]


def digest_of(value: Any) -> str:
    """Return a hash of plain data, in which sets have no order and other objects count by their `repr`."""
    text = json.dumps(value, default=lambda each: sorted(each) if isinstance(each, frozenset | set) else repr(each))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
