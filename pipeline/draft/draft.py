"""`draft_spec`: from a path to a draft spec that has been tried on the data."""

import itertools
import math
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from recordmill.pipeline.draft import folders, formats, pandas_index
from recordmill.pipeline.draft.chats import drop_mixed_contents
from recordmill.pipeline.draft.delimited import check_headers_match, check_sheets_match, sheet_options
from recordmill.pipeline.draft.document import Draft, Entry, to_dict
from recordmill.pipeline.draft.features import add_features
from recordmill.pipeline.draft.file_columns import SearchFolders
from recordmill.pipeline.draft.files import FoundFiles, find_files
from recordmill.pipeline.draft.listing import take_evenly
from recordmill.pipeline.draft.numpy_files import parallel_arrays
from recordmill.pipeline.draft.pickle_heads import loadable_files
from recordmill.pipeline.draft.pickles import pickle_options
from recordmill.pipeline.draft.sample import Sample, max_files, read_delimited_sample, read_sample, source_spec
from recordmill.pipeline.draft.splits import add_splits, set_split_paths
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.parser import parse_spec
from recordmill.transforms.sources.formats.text_file import MixedLineEnds
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.storage import read_budget, storage

_TRIED_FILES, _TRIED_BYTES = 500, 32 << 20
_COMPARED_SHEETS = 50
_NOT_TRIED_NOTE = "The draft was not tried on the data, since that would take long."
_CRS_END_LINES = Entry("lone_cr", "line_end", "the file has LFs too; write text if lone CRs belong to the values")
_UNSEEN_ROWS_NOTE = (
    "Columns and fields that first appear further on are left out, and numbers there may lose leading zeros or be "
    "rounded to float32."
)


def draft_spec(
    target: str, source_format: str | None = None, encoding: str | None = None, *, whole: bool = False
) -> Draft:
    """Draft a spec for some data.

    Args:
        target: A file, a folder or a glob.
        source_format: The format, if the user states it. Otherwise it is detected.
        encoding: The encoding of text that is not UTF-8.
        whole: Look at every row and file, however long that takes.
    """
    text_entries = [Entry("encoding", encoding)] if encoding else []
    try:
        with nullcontext() if whole else read_budget.limit_reading():
            try:
                return _draft(target, source_format, text_entries)
            except MixedLineEnds:
                return _draft(target, source_format, [*text_entries, _CRS_END_LINES])
    except read_budget.BudgetExceeded as error:
        raise InputError(
            f"{target} cannot be drafted in seconds: {error}. Add --whole to wait for it, or draft from a smaller "
            "file of the same kind and change the draft's path"
        ) from None


def _draft(target: str, source_format: str | None, text_entries: Sequence[Entry]) -> Draft:
    """Make one attempt at a draft. `text_entries` are the source's entries for its encoding and line ends."""
    draft = Draft(_dataset_name(target), [])
    found = find_files(draft, target)
    files: Sequence[InputFile] = found.files
    first = next((file.path for file in files if file.size), None)
    if first is None:
        raise InputError(f"{target} is empty, so there is nothing to draft from")
    kind = source_format or found.kind or formats.binary_format(first)
    # Refuse a wrong --format or --encoding before anything is read with it.
    source_spec([*draft.source, *text_entries], kind if kind not in (None, "conll") else "lines")
    if kind in formats.BINARY_FORMATS:
        files = _add_binary_options(draft, kind, first, files)
    else:
        _add_text_options(draft, kind, first, files, text_entries)
    sample = _add_file_features(draft, found) if kind == "files" else _add_row_features(draft, found, files)
    sample.whole &= found.whole
    if not sample.whole and to_dict(draft.source)["format"] not in ("files", "lines"):
        draft.notes.insert(0, _UNSEEN_ROWS_NOTE + (" init --whole looks further." if read_budget.current() else ""))
    if found.saved_splits:
        set_split_paths(draft, found.saved_splits)
    elif found.path_splits:
        add_splits(draft, found.path_splits, found.below)
    _add_closing_notes(draft, sample, "file" if kind == "files" else "row")
    return draft


def _add_binary_options(draft: Draft, kind: str, first: str, files: Sequence[InputFile]) -> Sequence[InputFile]:
    """Add the source's entries for a binary format, from the file `first`. Return the files to sample."""
    draft.source.insert(0, Entry("format", kind))
    if kind == "parquet" and pandas_index.parquet_loses_index(first):
        draft.notes.append(pandas_index.NOTE)
    if kind == "pickle":
        files = loadable_files(draft, files)
        entries, notes = pickle_options(first, ReadPlan(source_spec(draft.source).source))
        draft.source += entries
        draft.notes += notes
    if kind == "xlsx":
        read_plan = ReadPlan(source_spec(draft.source).source)
        entries, notes = sheet_options(first, read_plan)
        draft.source += entries
        draft.notes += notes
        with suppress(read_budget.BudgetExceeded):
            check_sheets_match(entries, take_evenly([file for file in files if file.size], _COMPARED_SHEETS), read_plan)
    return files


def _add_text_options(
    draft: Draft, kind: str | None, first: str, files: Sequence[InputFile], text_entries: Sequence[Entry]
) -> None:
    """Add the source's entries for a text format, from the file `first`. If `kind` is None, detect the format."""
    read_plan = ReadPlan(source_spec([*draft.source, *text_entries], "lines").source)
    try:
        (format_entry, *options), notes = formats.text_options(first, kind, read_plan)
    except MixedLineEnds:
        raise
    except InputError as error:
        raise InputError(re.sub(r"set `encoding(: |` to )([^`]*)`?", r"add --encoding \2", str(error))) from None
    draft.source = [format_entry, *draft.source, *text_entries, *options]
    draft.notes += notes
    if len(files) > 1:
        compared = take_evenly([file for file in files if file.size], max_files(files))
        with suppress(read_budget.BudgetExceeded):
            check_headers_match(to_dict(draft.source), compared, read_plan)


def _add_file_features(draft: Draft, found: FoundFiles) -> Sample:
    """Add the steps and features for one record per file, and try them on the first files."""
    unlabelled = found.path_splits.folders() if found.path_splits else ()
    folders.add_load_step(draft, [file.path for file in found.files], unlabelled, more_folders=found.more_folders)
    sizes = itertools.accumulate(file.size for file in found.files[:_TRIED_FILES])
    count = sum(size <= _TRIED_BYTES or read_budget.current() is None for size in sizes)
    sample = Sample(read=max(count, 1), whole=count == len(found.files))
    if not count:
        draft.notes.append(_NOT_TRIED_NOTE)
        return sample
    return _try_draft(draft, found, sample)


def _add_row_features(draft: Draft, found: FoundFiles, files: Sequence[InputFile]) -> Sample:
    """Add a feature for each column of `files`, and try the draft unless sampling has shown all of its rejects."""
    sample = _sample_columns(draft, files, found)
    sample.whole &= len(files) == len(found.files) and not _has_truncated_pickle()
    if len(files) > 1 or sample.has_quotes or to_dict(draft.source)["format"] not in ("csv", "tsv", "lines"):
        return _try_draft(draft, found, sample)
    return sample


def _has_truncated_pickle() -> bool:
    budget = read_budget.current()
    return budget is not None and bool(budget.heads)


def _dataset_name(target: str) -> str:
    """Derive the spec's `name` from the last component of a path that is not a wildcard."""
    components = storage.resolve(os.getcwd(), target).split("/")
    name = next((each for each in reversed(components) if each and not each.startswith("*")), "")
    suffix = formats.suffix_of(name)
    name = name[: name.lower().rindex(suffix)] if suffix else posixpath.splitext(name)[0]
    return re.sub(r"\W+", "_", name).encode()[:60].decode(errors="ignore").strip("_") or "dataset"


def _sample_columns(draft: Draft, files: Sequence[InputFile], found: FoundFiles) -> Sample:
    """Sample the rows of `files`, and add their features and those of the KEY=VALUE folders of all `found` files."""
    kind = to_dict(draft.source)["format"]
    arrays, others = parallel_arrays(files[0].path) if kind == "npz" else ([], [])
    if others:
        draft.notes.append(f"Left out, for another length or a type that cannot be read: {', '.join(others)}.")
    sample = read_delimited_sample(draft, files) if kind in ("csv", "tsv") else read_sample(draft.source, files, arrays)
    profiles = sample.profiles | folders.folder_columns(draft, found.files, sample.profiles)
    search = SearchFolders([file.path for file in found.files], found.folder)
    add_features(draft, profiles, sample.read - sample.rejected, search, wrapped=kind == "tfrecord")
    if not (draft.features or draft.feature_lists) or sample.rejected == sample.read > 0:
        cause = f": line {sample.rejects[0]['line']}: {sample.rejects[0]['message']}" if sample.rejects else ""
        raise InputError(f"{files[0].name} has no columns that can be read as {kind}{cause}")
    return sample


def _try_draft(draft: Draft, found: FoundFiles, sample: Sample) -> Sample:
    """Run the draft on the sample, and return the sample with the rejects that this finds."""
    from recordmill.pipeline.preview import preview

    try:
        spec = parse_spec(draft.text().encode(), "the draft", found.folder)
        spec = spec.model_copy(update={"source": spec.main_source.model_copy(update={"path": found.paths})})
        # Some errors come only at the end of the input, which a limit of exactly its rows would not reach.
        tried = preview(spec, 1, max(sample.read, 1) * (2 if sample.whole else 1))
    except (SpecError, InputError) as error:
        if read_budget.is_spent():
            draft.notes.append(_NOT_TRIED_NOTE)
        else:
            draft.warnings.append(f"This draft needs mending before it builds: {error}")
        return sample
    if tried.rejects and drop_mixed_contents(draft, tried.rejects[0]["message"]):
        return _try_draft(draft, found, sample)
    return replace(sample, rejected=tried.rejected, rejects=tried.rejects)


def _add_closing_notes(draft: Draft, sample: Sample, unit: str) -> None:
    """Add the opening note, and warn of rejects or of having no rows. `unit` is "row" or "file"."""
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
