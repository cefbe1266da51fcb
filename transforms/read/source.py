"""A source's files as typed batches, with the rows that cannot be read rejected."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import located
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.kernels.arrays import STRING, canonical, take
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import FILE_COLUMN, Reader, ReadPlan, Rows
from recordmill.transforms.read.registry import reader_class
from recordmill.transforms.rows.batch import LINE_BITS, Batch
from recordmill.transforms.rows.cells.convert import convert, split_lists
from recordmill.transforms.rows.faults import Fault


def reader_for(read_plan: ReadPlan, block_bytes: int | None = None) -> Reader:
    return reader_class(read_plan.options.format)(read_plan, block_bytes)


def stage_of(read_plan: ReadPlan) -> str:
    """The name under which a source's rows are counted."""
    return "read" if read_plan.at == ("source",) else f"steps[{read_plan.at[1]}] join source"


def read_batches(
    read_plan: ReadPlan, parts: Sequence[Part], counter: RowCounter, limit: int | None = None
) -> Iterator[Batch]:
    """The rows of `parts`, or the first `limit` of them, rejected ones included."""
    stage, files = stage_of(read_plan), [part.file for part in parts]
    for rows in reader_for(read_plan).read(parts):
        batch, faults = to_batch(rows, read_plan, files)
        if limit is not None:
            faults = [replace(fault, rows=fault.rows[fault.rows < limit]) for fault in faults]
            batch = batch.take(slice(0, limit))
            limit -= len(batch)
        counter.count(stage, "in", len(batch))
        batch = counter.reject(stage, batch, faults)
        counter.count(stage, "out", len(batch))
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
    columns, faults = {}, list(rows.faults)
    for name, column in cells.items():
        if wanted is not None and name not in wanted:
            continue
        if name in options.lists:
            with located(*read_plan.at, "lists", name):
                column = split_lists(column, options.lists[name])
        if name in read_plan.types or not isinstance(column, pa.Array):
            pattern = options.date_format.get(name) if isinstance(options.date_format, dict) else options.date_format
            with located(*read_plan.at, "types", name):
                column, found = convert(column, read_plan.types.get(name, "string"), options.decimal, pattern)
            faults += [fault.about(name) for fault in found]
        columns[name] = column
    which = np.searchsorted([file.index for file in files], rows.position >> LINE_BITS)
    if FILE_COLUMN not in columns and (wanted is None or FILE_COLUMN in wanted):
        names = [posixpath.basename(file.path).encode(errors="replace").decode() for file in files]
        columns[FILE_COLUMN] = take(pa.array(names, STRING), which)
    split = np.array([file.split for file in files], np.int64)[which]
    return Batch(columns, rows.position, split, originals=originals, origin=origin), faults
