"""From a path to a draft that has been tried on the data."""

import glob
import math
import os
import posixpath
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from recordmill.pipeline.draft import folders, formats
from recordmill.pipeline.draft.arrays import parallel_arrays
from recordmill.pipeline.draft.features import add_features
from recordmill.pipeline.draft.pickles import pickle_options
from recordmill.pipeline.draft.sampling import Sample, read_sample, read_table, source_spec
from recordmill.pipeline.draft.writing import Draft, Entry, settings
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.loading import parse_spec
from recordmill.transforms.read.listing import list_files
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.archives import members

_TRIED_FILES, _COMPARED_FILES = 500, 50


def draft_spec(target: str, stated: str | None = None, encoding: str | None = None) -> Draft:
    """A draft for a file, a folder or a glob. `stated` and `encoding` are what the user knows about it."""
    selected = _select(target)
    folder, paths = _spelling(target, selected.patterns)
    draft = Draft(_name(target), [Entry("path", paths if len(paths) > 1 else paths[0], _where(paths[0]))])
    draft.notes += selected.notes
    archives = [each for path in paths if members.is_archive(path) for each in storage.match(folder, path)]
    if archives:
        selected = folders.select_members(archives[0].path)
        draft.source.append(Entry("members", selected.patterns[0]))
        draft.notes += selected.notes
    files = list_files(source_spec(draft.source, "files").source, folder)
    read = {file.path.partition(members.SEPARATOR)[0] for file in files}
    if unread := [posixpath.basename(archive.path) for archive in archives if archive.path not in read]:
        draft.warnings.append(f"Left out, since `members` matches nothing in them: {', '.join(unread[:10])}.")
    first = next((file.path for file in files if file.size), None)
    if first is None:
        raise InputError(f"{target} is empty, so there is nothing to draft from")
    kind = stated or ("files" if selected.one_each or folders.loaded_as(first) else formats.binary_format(first))
    encoded = [Entry("encoding", encoding)] if encoding else []
    source_spec([*draft.source, *encoded], kind if kind not in (None, "conll") else "lines")
    if kind in formats.BINARY_FORMATS:
        draft.source.insert(0, Entry("format", kind))
        if kind == "pickle":
            entries, notes = pickle_options(first, ReadPlan(source_spec(draft.source).source))
            draft.source += entries
            draft.notes += notes
    else:
        read_plan = ReadPlan(source_spec([*draft.source, *encoded], "lines").source)
        try:
            (named, *options), notes = formats.text_options(first, kind, read_plan)
        except InputError as error:
            raise InputError(re.sub(r"set `encoding(: |` to )([^`]*)`?", r"add --encoding \2", str(error))) from None
        draft.source = [named, *draft.source, *encoded, *options]
        draft.notes += notes
        _compare_heads(draft, files, read_plan)
    if kind == "files":
        folders.add_loading(draft, [file.path for file in files])
        sample = _try(draft, folder, Sample(read=min(len(files), _TRIED_FILES), whole=len(files) <= _TRIED_FILES))
    else:
        sample = _describe_columns(draft, files)
        if len(files) > 1 or settings(draft.source)["format"] not in ("csv", "tsv", "lines"):
            sample = _try(draft, folder, sample)
    _conclude(draft, sample, "file" if kind == "files" else "row")
    return draft


def _select(target: str) -> folders.Selection:
    full = storage.resolve(os.getcwd(), target)
    if storage.info(full) or not storage.exists(full):
        return folders.Selection([full])
    if not (storage.is_remote(full) or os.path.isdir(full)):
        raise InputError(f"{target} is not a regular file")
    selected = folders.select_files(full)
    return replace(selected, patterns=[storage.join(full, pattern) for pattern in selected.patterns])


def _compare_heads(draft: Draft, files: Sequence[InputFile], read_plan: ReadPlan) -> None:
    """Warn if `skip_rows` suits the first file but not another, in which it could skip data."""
    options = settings(draft.source)
    if "skip_rows" not in options:
        return
    for file in files[1 :: len(files) // _COMPARED_FILES + 1]:
        theirs = settings(formats.text_options(file.path, options["format"], read_plan)[0]) if file.size else options
        if any(theirs.get(key) != options.get(key) for key in ("skip_rows", "columns")):
            draft.warnings.append(
                f"{file.name} does not start as the first file does; skip_rows may leave out its data."
            )
            return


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


def _describe_columns(draft: Draft, files: Sequence[InputFile]) -> Sample:
    kind = settings(draft.source)["format"]
    arrays, others = parallel_arrays(files[0].path) if kind == "npz" else ([], [])
    if others:
        draft.notes.append(f"Left out, for another length or a type that cannot be read: {', '.join(others)}.")
    sample = read_table(draft, files) if kind in ("csv", "tsv") else read_sample(draft.source, files, arrays)
    profiles = sample.profiles | folders.folder_columns(draft, files, sample.profiles)
    add_features(draft, profiles, sample.read - sample.rejected, wrapped=kind == "tfrecord")
    if not (draft.features or draft.feature_lists) or sample.rejected == sample.read > 0:
        cause = f": line {sample.rejects[0]['line']}: {sample.rejects[0]['message']}" if sample.rejects else ""
        raise InputError(f"{files[0].name} has no columns that can be read as {kind}{cause}")
    return sample


def _try(draft: Draft, folder: str, sample: Sample) -> Sample:
    """Run the draft, where what it rejects shows only then."""
    from recordmill.pipeline.preview import preview

    try:
        found = preview(parse_spec(draft.text().encode(), "the draft", folder), 1, max(sample.read, 1))
    except (SpecError, InputError) as error:
        draft.warnings.append(f"This draft needs mending before it builds: {error}")
        return sample
    return replace(sample, rejected=found.rejected, rejects=found.rejects)


def _conclude(draft: Draft, sample: Sample, unit: str) -> None:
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
