"""Everything outside the spec that a build depends on, found by listing alone, and the fingerprint of it all."""

import hashlib
import json
from dataclasses import dataclass

from recordmill.schemas.errors import located
from recordmill.schemas.loading import spec_data
from recordmill.schemas.manifest import InputInfo, release
from recordmill.schemas.spec import Spec
from recordmill.transforms.read.listing import list_files
from recordmill.transforms.read.reader import InputFile


@dataclass(frozen=True)
class Inputs:
    files: list[InputFile]
    joined: dict[int, list[InputFile]]
    """The files of each join, by the index of its step."""

    @property
    def all_files(self) -> list[InputFile]:
        """In the order of their indices."""
        return [*self.files, *(file for files in self.joined.values() for file in files)]

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.all_files]

    def described(self) -> list[InputInfo]:
        return [
            InputInfo(path=each.path.encode(errors="replace").decode(), size=each.size, modified=each.modified)
            for file in self.all_files
            for each in file.aligned or (file,)
        ]


def list_inputs(spec: Spec) -> Inputs:
    origin = spec.origin
    with located("source", "path"):
        inputs = Inputs(list_files(spec.source, origin.input_folder or origin.folder), {})
    for index, step in enumerate(spec.steps):
        if step.join:
            with located("steps", index, "join", "source", "path"):
                inputs.joined[index] = list_files(step.join.source, origin.folder, len(inputs.all_files))
    return inputs


def fingerprint(spec: Spec, inputs: Inputs, limit: int | None) -> str:
    parts = [release(), spec_data(spec), limit, [info.model_dump() for info in inputs.described()]]
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()
