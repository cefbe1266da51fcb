"""From a path to a draft that has been tried on the data."""

import itertools
import math
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from recordmill.pipeline.draft import folders, formats, indexes
from recordmill.pipeline.draft.arrays import parallel_arrays
from recordmill.pipeline.draft.chats import drop_mixed_contents
from recordmill.pipeline.draft.features import add_features
from recordmill.pipeline.draft.finding import Found, find_files
from recordmill.pipeline.draft.heads import compare_heads
from recordmill.pipeline.draft.pickle_heads import loadable_files
from recordmill.pipeline.draft.pickles import pickle_options
from recordmill.pipeline.draft.sampling import Sample, read_sample, read_table, source_spec
from recordmill.pipeline.draft.splits import add_splits
from recordmill.pipeline.draft.writing import Draft, Entry, settings
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.loading import parse_spec
from recordmill.transforms.sources.formats.text_file import MixedLineEnds
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.storage import glance, storage

_TRIED_FILES, _TRIED_BYTES = 500, 32 << 20
_NOT_TRIED = "The draft was not tried on the data, since that would take long."
_CRS_END_LINES = Entry("lone_cr", "line_end", "the file has LFs too; write text if lone CRs belong to the values")
_UNSEEN_ROWS = (
    "Columns and fields that first appear further on are left out, and numbers there may lose leading zeros or be "
    "rounded to float32."
)


def draft_spec(target: str, stated: str | None = None, encoding: str | None = None, *, whole: bool = False) -> Draft:
    """A draft for a file, a folder or a glob. `stated` and `encoding` are what the user knows about it.

    With `whole`, every row is looked at, however long that takes.
    """
    encoded = [Entry("encoding", encoding)] if encoding else []
    try:
        with nullcontext() if whole else glance.glancing():
            try:
                return _draft(target, stated, encoded)
            except MixedLineEnds:
                return _draft(target, stated, [*encoded, _CRS_END_LINES])
    except glance.TooMuch as error:
        raise InputError(
            f"{target} cannot be drafted in seconds: {error}. Add --whole to wait for it, or draft from a smaller "
            "file of the same kind and change the draft's path"
        ) from None


def _draft(target: str, stated: str | None, decoding: Sequence[Entry]) -> Draft:
    draft = Draft(_name(target), [])
    found = find_files(draft, target)
    files: Sequence[InputFile] = found.files
    first = next((file.path for file in files if file.size), None)
    if first is None:
        raise InputError(f"{target} is empty, so there is nothing to draft from")
    kind = stated or ("files" if found.one_each or folders.loaded_as(first) else formats.binary_format(first))
    source_spec([*draft.source, *decoding], kind if kind not in (None, "conll") else "lines")
    if kind in formats.BINARY_FORMATS:
        draft.source.insert(0, Entry("format", kind))
        if kind == "parquet" and indexes.parquet_loses_index(first):
            draft.notes.append(indexes.NOTE)
        if kind == "pickle":
            files = loadable_files(draft, files)
            entries, notes = pickle_options(first, ReadPlan(source_spec(draft.source).source))
            draft.source += entries
            draft.notes += notes
    else:
        read_plan = ReadPlan(source_spec([*draft.source, *decoding], "lines").source)
        try:
            (named, *options), notes = formats.text_options(first, kind, read_plan)
        except MixedLineEnds:
            raise
        except InputError as error:
            raise InputError(re.sub(r"set `encoding(: |` to )([^`]*)`?", r"add --encoding \2", str(error))) from None
        draft.source = [named, *draft.source, *decoding, *options]
        draft.notes += notes
        with suppress(glance.TooMuch):
            compare_heads(settings(draft.source), files, read_plan)
    if kind == "files":
        unlabelled = found.division.folders() if found.division else ()
        folders.add_loading(draft, [file.path for file in files], unlabelled, more_folders=found.more_folders)
        sizes = itertools.accumulate(file.size for file in files[:_TRIED_FILES])
        count = sum(size <= _TRIED_BYTES or glance.current() is None for size in sizes)
        sample = Sample(read=max(count, 1), whole=count == len(files))
        if count:
            sample = _try(draft, found, sample)
        else:
            draft.notes.append(_NOT_TRIED)
    else:
        sample = _describe_columns(draft, files, found.files)
        sample.whole &= len(files) == len(found.files) and not _has_stand_in()
        if len(files) > 1 or sample.has_quotes or settings(draft.source)["format"] not in ("csv", "tsv", "lines"):
            sample = _try(draft, found, sample)
    sample.whole &= found.whole
    if not sample.whole and settings(draft.source)["format"] not in ("files", "lines"):
        draft.notes.insert(0, _UNSEEN_ROWS + (" init --whole looks further." if glance.current() else ""))
    if found.division:
        add_splits(draft, found.division, found.below)
    _conclude(draft, sample, "file" if kind == "files" else "row")
    return draft


def _has_stand_in() -> bool:
    looking = glance.current()
    return looking is not None and bool(looking.heads)


def _name(target: str) -> str:
    parts = storage.resolve(os.getcwd(), target).split("/")
    name = next((part for part in reversed(parts) if part and not part.startswith("*")), "")
    suffix = formats.suffix_of(name)
    name = name[: name.lower().rindex(suffix)] if suffix else posixpath.splitext(name)[0]
    return re.sub(r"\W+", "_", name).encode()[:60].decode(errors="ignore").strip("_") or "dataset"


def _describe_columns(draft: Draft, files: Sequence[InputFile], listed: Sequence[InputFile]) -> Sample:
    """Add the features, from the rows of `files` and the folders of all that are `listed`."""
    kind = settings(draft.source)["format"]
    arrays, others = parallel_arrays(files[0].path) if kind == "npz" else ([], [])
    if others:
        draft.notes.append(f"Left out, for another length or a type that cannot be read: {', '.join(others)}.")
    sample = read_table(draft, files) if kind in ("csv", "tsv") else read_sample(draft.source, files, arrays)
    profiles = sample.profiles | folders.folder_columns(draft, listed, sample.profiles)
    add_features(draft, profiles, sample.read - sample.rejected, wrapped=kind == "tfrecord")
    if not (draft.features or draft.feature_lists) or sample.rejected == sample.read > 0:
        cause = f": line {sample.rejects[0]['line']}: {sample.rejects[0]['message']}" if sample.rejects else ""
        raise InputError(f"{files[0].name} has no columns that can be read as {kind}{cause}")
    return sample


def _try(draft: Draft, found: Found, sample: Sample) -> Sample:
    """Run the draft, where what it rejects shows only then."""
    from recordmill.pipeline.preview import preview

    try:
        spec = parse_spec(draft.text().encode(), "the draft", found.folder)
        spec = spec.model_copy(update={"source": spec.main_source.model_copy(update={"path": found.paths})})
        # Some refusals come only at the end of the input, which a limit of just its rows would not reach.
        tried = preview(spec, 1, max(sample.read, 1) * (2 if sample.whole else 1))
    except (SpecError, InputError) as error:
        if glance.is_spent():
            draft.notes.append(_NOT_TRIED)
        else:
            draft.warnings.append(f"This draft needs mending before it builds: {error}")
        return sample
    if tried.rejects and drop_mixed_contents(draft, tried.rejects[0]["message"]):
        return _try(draft, found, sample)
    return replace(sample, rejected=tried.rejected, rejects=tried.rejects)


def _conclude(draft: Draft, sample: Sample, unit: str) -> None:
    extent = f"{'all' if sample.whole else 'the first'} {sample.read:,} {unit}{'s' * (sample.read != 1)}"
    draft.notes.insert(0, f"Drafted by recordmill init from {extent}. Check it with: recordmill preview SPEC")
    if sample.rejected:
        first = sample.rejects[0]
        share = f"{min(math.ceil(200 * sample.rejected / sample.read), 100)}%"
        allowed = sample.rejected if sample.whole else share
        draft.checks.append(Entry("max_rejected", allowed, "to build without the rejected rows", hint=True))
        draft.warnings.append(
            f"{sample.rejected:,} of the {unit}s will be rejected, which stops the build. Mend them, or uncomment "
            f"checks.max_rejected. The first is {first['file']}, line {first['line']}: {first['message']}"
        )
    if not sample.read:
        draft.checks.append(Entry("min_records", 0))
        draft.warnings.append("There are no rows, so the types are not known.")
