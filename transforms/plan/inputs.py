"""Everything outside the spec that a build depends on is found here by listing alone, and given a fingerprint."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from recordmill.schemas.errors import located
from recordmill.schemas.load import Load
from recordmill.schemas.loading import spec_data
from recordmill.schemas.manifest import InputInfo, release
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps import StepSpec
from recordmill.schemas.vocabularies import Pretrained
from recordmill.transforms.dataset.lending import Lender, find_lender
from recordmill.transforms.dataset.watching import MediaFolder, Watched
from recordmill.transforms.read.listing import list_files, reached_twice
from recordmill.transforms.read.parts import PATH_COLUMN, InputFile, folder_values
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.storage import FileInfo
from recordmill.transforms.text.model_files import own_files


@dataclass(frozen=True)
class Inputs:
    files: list[InputFile]
    """The files of the source, or of all the `sources` in their order."""
    joined: dict[int, list[InputFile]]
    """The files of each second source, by the index of its step."""
    carried: list[FileInfo] = field(default_factory=list)
    """The small files whose content travels in the graph: code, given vocabularies and tokenizers."""
    media: list[MediaFolder] = field(default_factory=list)
    lender: Lender | None = None
    doubts: list[str] = field(default_factory=list)
    """The warnings about files that were left out."""

    @property
    def all_files(self) -> list[InputFile]:
        """Return the files in the order of their indices."""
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

    def watched(self) -> Watched:
        """Return what must not change while the build runs. A stand-in for a source without files has no time."""
        files = {each.path: each for file in self.all_files for each in file.stored if each.modified}
        return Watched([*files.values(), *self.carried], self.media)

    def warnings(self) -> list[str]:
        by_source = [list(files) for _, files in groupby(self.files, lambda file: file.source)]
        return [*self.doubts, *filter(None, map(reached_twice, (*by_source, *self.joined.values())))]


def list_inputs(spec: Spec, files: list[InputFile] | None = None, dataset: str | None = None) -> Inputs:
    """List a spec's inputs. `files` stand in for a source that has none, and `dataset` is where the build writes."""
    origin = spec.origin
    doubts: list[str] = []
    inputs = Inputs(files or _source_files(spec, dataset, doubts), {}, doubts=doubts)
    for index, step in enumerate(spec.steps):
        if source := step.files.source:
            with located("steps", index, step.kind, "source", "path"):
                inputs.joined[index] = list_files(source, origin.folder, len(inputs.all_files), dataset, doubts)
    # One that is missing is reported by the plan, with its place in the spec.
    inputs.carried.extend(filter(None, _carried(spec)))
    return replace(inputs, lender=find_lender(spec, dataset))


def _source_files(spec: Spec, dataset: str | None, doubts: list[str]) -> list[InputFile]:
    origin = spec.origin
    if spec.sources is None:
        with located("source", "path"):
            return list_files(spec.source, origin.input_folder or origin.folder, 0, dataset, doubts)
    files: list[InputFile] = []
    for index, (name, source) in enumerate(spec.sources.items()):
        with located("sources", name, "path"):
            found = list_files(source, origin.folder, len(files), dataset, doubts)
        own_splits = source.path if isinstance(source.path, dict) else ["train"]
        splits = [spec.split_names.index(split) for split in own_splits] if spec.splits_by_path else [0]
        files += [replace(file, source=index, split=splits[file.split]) for file in found]
    return files


def _lists_of_steps(spec: Spec) -> Iterator[tuple[Spec, Sequence[StepSpec]]]:
    """Yield the steps of each of several sources, and then the spec's, each with the spec as they see it."""
    for name, source in (spec.sources or {}).items():
        yield spec.with_only(name), source.steps
    yield spec, spec.steps


def with_media(spec: Spec, inputs: Inputs) -> Inputs:
    """Return the inputs with the folders of media files listed, which only a build needs."""
    loads = (
        load
        for seen, steps in _lists_of_steps(spec)
        for step in steps
        if (load := step.files.media) and not _loads_the_source(seen, steps, load)
    )
    folders = {(storage.resolve(spec.origin.folder, load.root or "."), load.as_): None for load in loads}
    media = [MediaFolder.of(path, kind, holds_project=path == spec.origin.folder) for path, kind in folders]
    return replace(inputs, media=media)


def fingerprint(spec: Spec, inputs: Inputs, limit: int | None) -> str:
    """Hash what a build depends on. The files that `source.path` matches count, and not how it was spelled."""
    data = spec_data(spec)
    for source in data["sources"].values() if spec.sources else [data["source"]]:
        source["path"] = spec.split_names
    if inputs.lender and inputs.lender.digest:
        data["fitted_from"] = inputs.lender.digest
    real_folder = functools.cache(os.path.realpath)

    def identity(file: FileInfo) -> list[object]:
        folder, name = os.path.split(file.path)
        return [folder if storage.is_remote(file.path) else real_folder(folder), name, file.size, file.modified]

    names_path = PATH_COLUMN in json.dumps(data, default=repr).lower()

    sources = spec.all_sources

    def spelling(file: InputFile) -> list[object]:
        """Return as much of how a path is spelled as can reach the records."""
        name = sources[file.source].format == "files" and file.name
        return [name, names_path and file.path[file.below :], "=" in file.name and folder_values(file.name)]

    files = [[f.split, *spelling(f), *map(identity, f.aligned or (f,))] for f in inputs.all_files]
    parts: list[object] = [
        release(),
        data,
        limit,
        files,
        [*map(_hash, inputs.carried)],
        [folder.digest for folder in inputs.media],
    ]
    if spec.sources:
        parts.append([file.source for file in inputs.files])
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def _carried(spec: Spec) -> Iterator[FileInfo | None]:
    folder = spec.origin.folder
    names = [code for _, steps in _lists_of_steps(spec) for step in steps if (code := step.files.code)]
    names += [options.file for options in spec.vocabularies.values() if options.file]
    yield from (storage.info(storage.resolve(folder, name)) for name in names)
    for options in spec.vocabularies.values():
        if isinstance(options.tokenizer, Pretrained):
            yield from own_files(options.tokenizer, folder)


def _hash(file: FileInfo) -> str | None:
    """Hash a file by its content, since a fresh checkout or image gives the same code a new time."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(storage.read_bytes(file.path)).hexdigest()
    return None


def _loads_the_source(spec: Spec, steps: Sequence[StepSpec], load: Load) -> bool:
    rewritten = any(step.files.code or "path" in (step.derive or ()) for step in steps)
    is_files = spec.source is not None and spec.source.format == "files"
    return is_files and load.from_ == "path" and load.root is None and not rewritten
