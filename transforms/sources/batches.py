"""Conversion of a reader's `Rows` into typed batches, with bad rows rejected and every row counted."""

import contextlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, error_location
from recordmill.schemas.reasons import Reason
from recordmill.schemas.urls import without_secrets
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import READ, Count, StageKind
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    Mask,
    canonical,
    is_list,
    is_text,
    items_of,
    leaf_type,
    list_array,
    mask_of,
    offsets_of,
    take,
    valid_of,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.batch import LINE_BITS, Batch
from recordmill.transforms.rows.cells.convert import Cells, TextLists, convert, split_lists
from recordmill.transforms.rows.fingerprints import EXACT_FLOATS, fingerprints
from recordmill.transforms.rows.hidden_columns import raw_fingerprints_name
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.sources.file_checks import check_expected_columns
from recordmill.transforms.sources.input_files import ByteRange, InputFile, file_at
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.registry import reader_class
from recordmill.transforms.sources.virtual_columns import LINE_COLUMN, virtual_or_stored_column
from recordmill.transforms.storage import prefetch
from recordmill.transforms.storage.archives import members


def reader_for(read_plan: ReadPlan, block_bytes: int | None = None) -> Reader:
    """Return the reader for a plan. `block_bytes` overrides the amount of input in a batch."""
    return reader_class(read_plan.options.format)(read_plan, block_bytes)


def read_rows(read_plan: ReadPlan, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
    """Yield the reader's rows of the byte ranges, while the small remote files among them are fetched ahead."""
    whole_files = (each.file.stored for each in byte_ranges if each.size == each.file.size)
    return prefetch.iterate(reader_for(read_plan).read(byte_ranges), whole_files)


def read_batches(
    read_plan: ReadPlan, byte_ranges: Sequence[ByteRange], counter: RowCounter, limit: int | None = None
) -> Iterator[Batch]:
    """Read byte ranges, and yield their valid rows as batches.

    Args:
        read_plan: How to read the source.
        byte_ranges: One read task.
        counter: Receives the row counts and the rejects.
        limit: The maximum number of rows to read, rejected ones included.
    """
    found = read_rows(read_plan, byte_ranges)
    # Keep the archive open, since later steps may load members from it.
    with members.keep_open(archive.path for byte_range in byte_ranges[:1] for archive in byte_range.file.archives):
        yield from count_and_type(found, read_plan, [byte_range.file for byte_range in byte_ranges], counter, limit)


def count_and_type(
    found: Iterable[Rows],
    read_plan: ReadPlan,
    files: Sequence[InputFile],
    counter: RowCounter,
    limit: int | None = None,
) -> Iterator[Batch]:
    """Apply types to a reader's rows, count them, and yield the valid ones. The arguments are as in `read_batches`."""
    is_limited = limit is not None
    for rows in found:
        batch, row_errors = to_batch(rows, read_plan, files)
        if limit is not None:
            row_errors = [replace(row_error, rows=row_error.rows[row_error.rows < limit]) for row_error in row_errors]
            batch = batch.take(slice(0, limit))
            limit -= len(batch)
        for check in (*rows.checks, *check_expected_columns(rows, files, read_plan)):
            if not (is_limited and check.needs_whole_file):
                counter.counts.add_file_check(file_at(files, check.file).name, check.topic, check.message)
        counter.counts.type_families.update(rows.type_families)
        if read_plan.stage.kind is StageKind.SOURCE_READ:
            counter.count(READ, Count.IN, len(batch))
            counter.count(READ, Count.OUT, len(batch))
        counter.count(read_plan.stage, Count.IN, len(batch))
        if rows.skipped is None:
            batch = counter.reject(read_plan.stage, batch, row_errors)
        else:
            row_errors = [
                replace(row_error, rows=row_error.rows[~rows.skipped[row_error.rows]]) for row_error in row_errors
            ]
            batch = counter.reject_and_filter(read_plan.stage, batch, ~rows.skipped[: len(batch)], row_errors)
        counter.count(read_plan.stage, Count.OUT, len(batch))
        yield batch if read_plan.only_positions is None else batch.filter(read_plan.wanted_rows(batch.position))
        if limit == 0:
            return


def to_batch(rows: Rows, read_plan: ReadPlan, files: Sequence[InputFile]) -> tuple[Batch, list[RowError]]:
    """Return the rows as a typed batch, bad rows included, and their row errors.

    Adds `_file` and the virtual columns. `files` must include the file of every row, sorted by index.
    """
    options, wanted = read_plan.options, read_plan.columns
    cells = {name: canonical(c) if isinstance(c, pa.Array | pa.ChunkedArray) else c for name, c in rows.columns.items()}
    originals, original_index = rows.originals, rows.original_index
    if originals is None and cells and all(isinstance(column, pa.Array) for column in cells.values()):
        originals, original_index = (
            pa.StructArray.from_arrays(list(cells.values()), list(cells)),
            np.arange(len(rows.position)),
        )
    file_indices = np.searchsorted([file.index for file in files], rows.position >> LINE_BITS)
    for name in sorted(read_plan.virtual_columns):
        if wanted is None or name in wanted:
            cells[name] = virtual_or_stored_column(name, cells.get(name), read_plan, rows.position, files, file_indices)
    columns, hidden, row_errors = {}, {}, list(rows.row_errors)
    for name, column in cells.items():
        if wanted is not None and name not in wanted:
            continue
        column = _apply_missing_and_lists(name, column, read_plan)
        columns[name], column_errors = _apply_type(name, column, read_plan)
        row_errors += column_errors
        if name in read_plan.not_null:
            row_errors += row_errors_at(_missing_rows(columns[name]), Reason.MISSING_VALUE, f"{name} is missing")
        if name in read_plan.fingerprint_columns:
            untyped = _untyped_values(rows.untyped.get(name, column), columns[name])
            hidden[raw_fingerprints_name(name)] = fingerprints(untyped, options.decimal)
    if FILE_COLUMN not in columns and (wanted is None or FILE_COLUMN in wanted):
        names = [posixpath.basename(without_secrets(file.path)).encode(errors="replace").decode() for file in files]
        columns[FILE_COLUMN] = take(pa.array(names, STRING), file_indices)
    split = np.array([file.split for file in files], np.int64)[file_indices]
    return Batch(
        columns, rows.position, split, hidden=hidden, originals=originals, original_index=original_index
    ), row_errors


def typed_column(name: str, cells: Cells, read_plan: ReadPlan) -> tuple[pa.Array, list[RowError]]:
    """Apply `missing`, `lists` and `types` to one column, as `to_batch` does. Return it and its row errors."""
    return _apply_type(name, _apply_missing_and_lists(name, cells, read_plan), read_plan)


def virtual_column_types(read_plan: ReadPlan) -> ColumnTypes:
    """Return the types of the virtual columns after `lists` and `types` are applied."""
    batch, _ = to_batch(Rows({}, np.zeros(0, np.int64)), read_plan, [])
    return {name: batch.columns[name].type for name in sorted(read_plan.virtual_columns)}


def _missing_rows(column: pa.Array) -> Indices:
    """Return the rows whose value is null, NaN or empty text."""
    missing = mask_of(column.is_null(nan_is_null=True))
    return np.flatnonzero(missing | (np.diff(offsets_of(column)) == 0) if is_text(column.type) else missing)


def _apply_missing_and_lists(name: str, cells: Cells, read_plan: ReadPlan) -> Cells:
    """Apply `missing` and `lists` to a column. Both a whole list and its items can be missing."""
    options = read_plan.options
    if options.missing and not (name == LINE_COLUMN and name in read_plan.virtual_columns):
        cells = null_missing_values(cells, options.missing)
    if name not in options.lists:
        return cells
    with error_location(*read_plan.at, "lists", name):
        cells = split_lists(cells, options.lists[name])
    return null_missing_values(cells, options.missing) if options.missing else cells


def _apply_type(name: str, cells: Cells, read_plan: ReadPlan) -> tuple[pa.Array, list[RowError]]:
    """Convert a column to its declared type, or text cells to strings. Return it and its row errors."""
    options = read_plan.options
    if name not in read_plan.types and isinstance(cells, pa.Array):
        return cells, []
    pattern = options.date_format.get(name) if isinstance(options.date_format, dict) else options.date_format
    type_name, is_virtual = read_plan.types.get(name, "string"), name in read_plan.virtual_columns
    with error_location(*read_plan.at, "types", name):
        if type_name == "float32" and isinstance(cells, pa.Array) and pa.types.is_timestamp(leaf_type(cells.type)):
            raise SpecError("float32 would round these timestamps to about two minutes; write int64 or float64")
        column, row_errors = convert(cells, type_name, "." if is_virtual else options.decimal, pattern)
    if options.missing and type_name in ("int64", "float32", "float64") and not is_virtual:
        column = null_missing_values(column, options.missing)  # -999 also stands for -999.0.
    if read_plan.has_user_function and name not in options.types:
        advice = f"the column has its feature's type; to give a python step its text, set `types: {{{name}: string}}`"
        row_errors = [row_error.with_advice(advice) for row_error in row_errors]
    return column, [row_error.with_subject(name) for row_error in row_errors]


def _untyped_values(cells: Cells, typed: pa.Array) -> pa.Array:
    """Return a column with the fingerprints that the cells would have without a declared type."""
    if isinstance(cells, pa.Array):
        return cells
    # If the conversion was exact, the typed values have the same fingerprints as the text.
    if typed.type == pa.int64():
        return typed
    if typed.type == pa.float64() and pc.all(pc.less(pc.abs(typed), EXACT_FLOATS), min_count=0).as_py():
        return typed
    return convert(cells, "string")[0]


def null_missing_values(cells: Cells, spellings: Sequence[str]) -> pa.Array:
    """Replace the values that a source's `missing` lists with null, also inside lists and structs."""
    if isinstance(cells, Spans):
        cells = cells.to_array()
    if isinstance(cells, TextLists):
        return list_array(cells.offsets, null_missing_values(cells.items, spellings), cells.valid)
    if is_list(cells.type):
        offsets, items = items_of(cells)
        return list_array(offsets, null_missing_values(items, spellings), valid_of(cells))
    if pa.types.is_struct(cells.type) and cells.type.num_fields:
        fields = [null_missing_values(field, spellings) for field in cells.flatten()]
        return pa.StructArray.from_arrays(fields, cells.type.names, mask=cells.is_null())
    found = matches_spelling(cells, spellings)
    return pc.if_else(found, None, cells) if found.any() else cells


def matches_spelling(values: pa.Array, spellings: Sequence[str]) -> Mask:
    """Return a mask of the values that equal a spelling. Text is compared trimmed, and numbers by value."""
    dtype = values.type
    if is_text(dtype):
        values = pc.ascii_trim_whitespace(values.view(STRING))
        listed = pc.ascii_trim_whitespace(pa.array(spellings, STRING))
    elif pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        listed = pa.array([], dtype)
        for spelling in spellings:
            with contextlib.suppress(pa.ArrowException):
                number = pa.array([spelling], STRING)
                number = convert(number, "int64")[0] if pa.types.is_integer(dtype) else number
                listed = pa.concat_arrays([listed, number.cast(dtype).drop_null()])
    else:
        return np.zeros(len(values), np.bool_)
    return pc.is_in(values, listed).to_numpy(zero_copy_only=False)
