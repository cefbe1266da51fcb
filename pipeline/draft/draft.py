"""From a path to a draft that has been tried on the data."""

import glob
import math
import os
import posixpath
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from recordmill.pipeline.draft import folders, formats
from recordmill.pipeline.draft.arrays import parallel_arrays
from recordmill.pipeline.draft.columns import Path, Profile, TextProfile, leaves
from recordmill.pipeline.draft.features import add_features
from recordmill.pipeline.draft.pickles import pickle_options
from recordmill.pipeline.draft.tables import quoting
from recordmill.pipeline.draft.writing import Draft, Entry, settings
from recordmill.pipeline.rejects import first_rejects
from recordmill.pipeline.specs import explained
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.loading import make_spec, parse_spec
from recordmill.schemas.reasons import Reason
from recordmill.schemas.sources import TextSource
from recordmill.schemas.spec import Origin, Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import READ
from recordmill.transforms.read.listing import list_files
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.storage import storage

SAMPLE_BYTES = 256 << 20
_TRIED_FILES = 500
_NAME_ENCODING = "name the file's encoding with --encoding, such as cp1252, gb18030 or utf-16"


@dataclass
class _Sample:
    profiles: dict[Path, Profile] = field(default_factory=dict)
    read: int = 0
    rejected: int = 0
    rejects: list[dict[str, Any]] = field(default_factory=list)
    """The first, if there are any."""
    whole: bool = True


def draft_spec(target: str, stated: str | None = None, encoding: str | None = None) -> Draft:
    """A draft for a file, a folder or a glob. `stated` and `encoding` are what the user knows about it."""
    patterns, one_each = _patterns(target)
    folder, paths = _spelling(target, patterns)
    draft = Draft(_name(target), [Entry("path", paths if len(paths) > 1 else paths[0], _where(paths[0]))])
    files = list_files(_spec(draft.source, "files").source, folder)
    first = next((file.path for file in files if file.size), None)
    if first is None:
        raise InputError(f"{target} is empty, so there is nothing to draft from")
    kind = stated or ("files" if one_each or folders.loaded_as(first) else formats.binary_format(first))
    encoded = [Entry("encoding", encoding)] if encoding else []
    _spec([*draft.source, *encoded], kind if kind not in (None, "conll") else "lines")
    if kind in formats.BINARY_FORMATS:
        draft.source.insert(0, Entry("format", kind))
        draft.source += pickle_options(first, ReadPlan(_spec(draft.source).source)) if kind == "pickle" else []
    else:
        read_plan = ReadPlan(_spec([*draft.source, *encoded], "lines").source)
        try:
            (named, *options), draft.notes = formats.text_options(first, kind, read_plan)
        except InputError as error:
            raise InputError(re.sub(r"set `encoding(: |` to )([^`]*)`?", r"add --encoding \2", str(error))) from None
        draft.source = [named, *draft.source, *encoded, *options]
    if kind == "files":
        folders.add_loading(draft, [file.path for file in files])
        sample = _try(draft, folder, _Sample(read=min(len(files), _TRIED_FILES), whole=len(files) <= _TRIED_FILES))
    else:
        sample = _describe_columns(draft, files)
        if len(files) > 1 or settings(draft.source)["format"] not in ("csv", "tsv", "lines"):
            sample = _try(draft, folder, sample)
    _conclude(draft, sample, "file" if kind == "files" else "row")
    return draft


def _patterns(target: str) -> tuple[list[str], bool]:
    full = storage.resolve(os.getcwd(), target)
    if storage.info(full) or not storage.exists(full):
        return [full], False
    if not (storage.is_remote(full) or os.path.isdir(full)):
        raise InputError(f"{target} is not a regular file")
    patterns, one_each = folders.folder_patterns(full)
    return [storage.join(full, pattern) for pattern in patterns], one_each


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


def _name(target: str) -> str:
    parts = storage.resolve(os.getcwd(), target).split("/")
    name = next((part for part in reversed(parts) if part and not part.startswith("*")), "")
    suffix = formats.suffix_of(name)
    name = name[: name.lower().rindex(suffix)] if suffix else posixpath.splitext(name)[0]
    return re.sub(r"\W+", "_", name).encode()[:60].decode(errors="ignore").strip("_") or "dataset"


def _spec(source: Sequence[Entry], kind: str | None = None) -> Spec:
    """A spec with only a checked source."""
    options = settings(source) | ({"format": kind} if kind else {})
    return make_spec({"name": "draft", "source": options, "features": {"any": "string"}}, Origin("init"))


def _describe_columns(draft: Draft, files: Sequence[InputFile]) -> _Sample:
    kind = settings(draft.source)["format"]
    arrays, others = parallel_arrays(files[0].path) if kind == "npz" else ([], [])
    if others:
        draft.notes.append(f"Left out, for another length or a type that cannot be read: {', '.join(others)}.")
    sample = _read_table(draft, files) if kind in ("csv", "tsv") else _read(draft.source, files, arrays)
    add_features(draft, sample.profiles, sample.read - sample.rejected, wrapped=kind == "tfrecord")
    if not (draft.features or draft.feature_lists) or sample.rejected == sample.read > 0:
        cause = f": line {sample.rejects[0]['line']}: {sample.rejects[0]['message']}" if sample.rejects else ""
        raise InputError(f"{files[0].name} has no columns that can be read as {kind}{cause}")
    return sample


def _read_table(draft: Draft, files: Sequence[InputFile]) -> _Sample:
    """Rows further on may show that the head misled about quotes."""
    options = settings(draft.source)
    quoted = options.get("quoted", options["format"] == "csv")
    other = [*(entry for entry in draft.source if entry.key != "quoted"), quoting(not quoted)]
    outcome: _Sample | InputError
    try:
        outcome = _read(draft.source, files)
    except InputError as error:
        outcome = error
    if isinstance(outcome, InputError) or outcome.rejected:
        with suppress(InputError):
            if not (second := _read(other, files)).rejected:
                draft.source = other
                return second
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _read(source: Sequence[Entry], files: Sequence[InputFile], required: Sequence[str] = ()) -> _Sample:
    spec, counter, sample, size = _spec(source), RowCounter(), _Sample(), 0
    profile = TextProfile if spec.source.format in ("csv", "tsv") else Profile
    names, read_plan = [file.name for file in files], ReadPlan(spec.source, required=frozenset(required))
    with explained(spec, names):
        for batch in read_batches(read_plan, [Part(file) for file in files], counter):
            for name, column in batch.columns.items():
                for path, leaf in leaves((name,), column) if name != FILE_COLUMN else ():
                    sample.profiles.setdefault(path, profile()).add(leaf)
            if counter.counts.reasons[Reason.BAD_ENCODING] and isinstance(spec.source, TextSource):
                rejects = first_rejects(counter, names, 10_000)
                bad = next((each for each in rejects if each["reason"] == Reason.BAD_ENCODING), rejects[0])
                raise InputError(
                    f"{bad['file']}, line {bad['line']}: not {spec.source.encoding} text; {_NAME_ENCODING}"
                )
            sample.rejects = sample.rejects or first_rejects(counter, names, 1)
            counter.rejects.tables.clear()
            size += batch.nbytes if batch.originals is None else batch.originals.nbytes
            if size > SAMPLE_BYTES:
                sample.whole = False
                break
    counts = counter.counts.of(READ)
    return replace(sample, read=counts.rows_in, rejected=counts.rejected)


def _try(draft: Draft, folder: str, sample: _Sample) -> _Sample:
    """Run the draft, where what it rejects shows only then."""
    from recordmill.pipeline.preview import preview

    try:
        found = preview(parse_spec(draft.text().encode(), "the draft", folder), 1, max(sample.read, 1))
    except (SpecError, InputError) as error:
        draft.warnings.append(f"This draft needs mending before it builds: {error}")
        return sample
    return replace(sample, rejected=found.rejected, rejects=found.rejects)


def _conclude(draft: Draft, sample: _Sample, unit: str) -> None:
    extent = f"{'all' if sample.whole else 'the first'} {sample.read:,} {unit}{'s' * (sample.read != 1)}"
    draft.notes.insert(0, f"Drafted by recordmill init from {extent}. Check it with: recordmill preview SPEC")
    if sample.rejected:
        first = sample.rejects[0]
        share = f"{min(math.ceil(200 * sample.rejected / sample.read), 100)}%"
        draft.checks.append(Entry("max_rejected", sample.rejected if sample.whole else share, "see the top"))
        draft.warnings.append(
            f"{sample.rejected:,} of the {unit}s will be rejected, which checks.max_rejected allows. "
            f"The first is {first['file']}, line {first['line']}: {first['message']}"
        )
    if not sample.read:
        draft.checks.append(Entry("min_records", 0))
        draft.warnings.append("There are no rows, so the types are not known.")
