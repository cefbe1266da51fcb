"""A source's files become typed batches here, and the rows that cannot be read are rejected."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.urls import without_secrets
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.accounting.stages import READ, StageKind
from recordmill.transforms.kernels.arrays import STRING, canonical, leaf_type, take
from recordmill.transforms.rows.batch import LINE_BITS, Batch
from recordmill.transforms.rows.cells.convert import Cells, convert, split_lists
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.fingerprints import EXACT_FLOATS, fingerprints
from recordmill.transforms.rows.notes import as_read_note
from recordmill.transforms.sources.absence import doubt_absence
from recordmill.transforms.sources.missing import with_missing
from recordmill.transforms.sources.parts import InputFile, Part, file_at
from recordmill.transforms.sources.places import LINE_COLUMN, own_or_placed
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.registry import reader_class
from recordmill.transforms.storage.archives import members


def reader_for(read_plan: ReadPlan, block_bytes: int | None = None) -> Reader:
    return reader_class(read_plan.options.format)(read_plan, block_bytes)


def read_batches(
    read_plan: ReadPlan, parts: Sequence[Part], counter: RowCounter, limit: int | None = None
) -> Iterator[Batch]:
    """Yield the sound rows of `parts`. A `limit` counts the rejected rows too."""
    found = reader_for(read_plan).read(parts)
    # The archive stays open while later steps load from it, however many others are opened meanwhile.
    with members.holding(archive.path for part in parts[:1] for archive in part.file.archives):
        yield from count_and_type(found, read_plan, [part.file for part in parts], counter, limit)


def count_and_type(
    found: Iterable[Rows],
    read_plan: ReadPlan,
    files: Sequence[InputFile],
    counter: RowCounter,
    limit: int | None = None,
) -> Iterator[Batch]:
    """Yield the sound ones among the rows that a reader found in `files`, and count them all."""
    is_limited = limit is not None
    for rows in found:
        batch, faults = to_batch(rows, read_plan, files)
        if limit is not None:
            faults = [replace(fault, rows=fault.rows[fault.rows < limit]) for fault in faults]
            batch = batch.take(slice(0, limit))
            limit -= len(batch)
        for doubt in (*rows.doubts, *doubt_absence(rows, files, read_plan)):
            if not (is_limited and doubt.needs_whole_file):
                counter.counts.note_doubt(file_at(files, doubt.file).name, doubt.topic, doubt.message)
        counter.counts.own_types.update(rows.own_types)
        if read_plan.stage.kind is StageKind.SOURCE_READ:
            counter.count(READ, Count.IN, len(batch))
            counter.count(READ, Count.OUT, len(batch))
        counter.count(read_plan.stage, Count.IN, len(batch))
        if rows.skipped is None:
            batch = counter.reject(read_plan.stage, batch, faults)
        else:
            faults = [replace(fault, rows=fault.rows[~rows.skipped[fault.rows]]) for fault in faults]
            batch = counter.sift(read_plan.stage, batch, ~rows.skipped[: len(batch)], faults)
        counter.count(read_plan.stage, Count.OUT, len(batch))
        yield batch
        if limit == 0:
            return


def to_batch(rows: Rows, read_plan: ReadPlan, files: Sequence[InputFile]) -> tuple[Batch, list[Fault]]:
    """Give each column its type, and add what every source offers. `files` are those that the rows may be from."""
    options, wanted = read_plan.options, read_plan.columns
    cells = {name: canonical(c) if isinstance(c, pa.Array | pa.ChunkedArray) else c for name, c in rows.columns.items()}
    originals, origin = rows.originals, rows.origin
    if originals is None and cells and all(isinstance(column, pa.Array) for column in cells.values()):
        originals, origin = pa.StructArray.from_arrays(list(cells.values()), list(cells)), np.arange(len(rows.position))
    which = np.searchsorted([file.index for file in files], rows.position >> LINE_BITS)
    for name in sorted(read_plan.from_places):
        if wanted is None or name in wanted:
            cells[name] = own_or_placed(name, cells.get(name), read_plan, rows.position, files, which)
    columns, notes, faults = {}, {}, list(rows.faults)
    for name, column in cells.items():
        if wanted is not None and name not in wanted:
            continue
        column = _prepared(name, column, read_plan)
        columns[name], found = _typed(name, column, read_plan)
        faults += found
        if name in read_plan.as_read:
            untyped = _without_type(rows.untyped.get(name, column), columns[name])
            notes[as_read_note(name)] = fingerprints(untyped, options.decimal)
    if FILE_COLUMN not in columns and (wanted is None or FILE_COLUMN in wanted):
        names = [posixpath.basename(without_secrets(file.path)).encode(errors="replace").decode() for file in files]
        columns[FILE_COLUMN] = take(pa.array(names, STRING), which)
    split = np.array([file.split for file in files], np.int64)[which]
    return Batch(columns, rows.position, split, notes=notes, originals=originals, origin=origin), faults


def typed_column(name: str, cells: Cells, read_plan: ReadPlan) -> tuple[pa.Array, list[Fault]]:
    """Return one column as `to_batch` would."""
    return _typed(name, _prepared(name, cells, read_plan), read_plan)


def typed_places(read_plan: ReadPlan) -> ColumnTypes:
    """Return the types that the columns from places have, once `lists` and `types` are applied."""
    batch, _ = to_batch(Rows({}, np.zeros(0, np.int64)), read_plan, [])
    return {name: batch.columns[name].type for name in sorted(read_plan.from_places)}


def _prepared(name: str, cells: Cells, read_plan: ReadPlan) -> Cells:
    """Apply `missing` and `lists` to a column. A list can be missing as a whole, and so can its items."""
    options = read_plan.options
    if options.missing and not (name == LINE_COLUMN and name in read_plan.from_places):
        cells = with_missing(cells, options.missing)
    if name not in options.lists:
        return cells
    with located(*read_plan.at, "lists", name):
        cells = split_lists(cells, options.lists[name])
    return with_missing(cells, options.missing) if options.missing else cells


def _typed(name: str, cells: Cells, read_plan: ReadPlan) -> tuple[pa.Array, list[Fault]]:
    options = read_plan.options
    if name not in read_plan.types and isinstance(cells, pa.Array):
        return cells, []
    pattern = options.date_format.get(name) if isinstance(options.date_format, dict) else options.date_format
    kind, is_placed = read_plan.types.get(name, "string"), name in read_plan.from_places
    with located(*read_plan.at, "types", name):
        if kind == "float32" and isinstance(cells, pa.Array) and pa.types.is_timestamp(leaf_type(cells.type)):
            raise SpecError("float32 would round these timestamps to about two minutes; write int64 or float64")
        column, faults = convert(cells, kind, "." if is_placed else options.decimal, pattern)
    if options.missing and kind in ("int64", "float32", "float64") and not is_placed:
        column = with_missing(column, options.missing)  # -999 also stands for -999.0.
    if read_plan.opaque and name not in options.types:
        advice = f"the column has its feature's type; to give a python step its text, set `types: {{{name}: string}}`"
        faults = [fault.advising(advice) for fault in faults]
    return column, [fault.about(name) for fault in faults]


def _without_type(cells: Cells, typed: pa.Array) -> pa.Array:
    """Return a column that has the fingerprints which the cells would have if no type were declared."""
    if isinstance(cells, pa.Array):
        return cells
    # Parsing the text again is needless where the type has changed no value.
    if typed.type == pa.int64():
        return typed
    if typed.type == pa.float64() and pc.all(pc.less(pc.abs(typed), EXACT_FLOATS), min_count=0).as_py():
        return typed
    return convert(cells, "string")[0]
