"""The columns of a source, and their types, are found here before the build."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING, leaf_type
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, ReadPlan, Rows
from recordmill.transforms.sources.source import reader_for, to_batch
from recordmill.transforms.sources.widening import Widening
from recordmill.transforms.storage.streams import compression_of

_PEEK_BYTES = 256 << 10
_PEEK_FILES = 16


def peek_columns(read_plan: ReadPlan, files: Sequence[InputFile]) -> tuple[ColumnTypes, bool]:
    """Return the columns in the first rows, and whether those were all the rows.

    What the plan has `seen` was found further on, and takes the place of what the first rows show.
    """
    seen, complete = _peek(replace(read_plan, seen={}), files)
    return seen | read_plan.seen, complete


def peek_later_columns(read_plan: ReadPlan, files: Sequence[InputFile], names: Iterable[str]) -> ColumnTypes:
    """Return some columns that the first file lacks, as later files have them. The last is the likeliest to."""
    wanted, found = {name.casefold() for name in names}, ColumnTypes()
    for file in reversed(files[1:]):
        if not wanted:
            break
        seen, _ = _peek(replace(read_plan, seen={}), [file])
        found |= {name: kind for name, kind in seen.items() if name.casefold() in wanted}
        wanted -= {name.casefold() for name in seen}
    return found


def _peek(read_plan: ReadPlan, files: Sequence[InputFile]) -> tuple[ColumnTypes, bool]:
    reader = reader_for(read_plan, _PEEK_BYTES)
    can_widen = isinstance(reader, Widening)
    seen: ColumnTypes = {}
    for index, file in enumerate(files):
        # Empty files tell nothing, so those formats that depend on it look past any number of them.
        if index >= _PEEK_FILES and (seen or not can_widen):
            break
        found = reader.peek(file)
        if isinstance(found, Rows):
            typed = {name: column.type for name, column in to_batch(found, read_plan, [file])[0].columns.items()}
            found = typed | _without_values(found, read_plan) if can_widen else typed
        if found is None:
            continue
        if not reader.varying:
            return ({**found, FILE_COLUMN: STRING} if found else {}), False
        for name, kind in {**found, FILE_COLUMN: STRING}.items():
            seen[name] = _common_type(seen.get(name, kind), kind)
    small = all(
        file.size <= _PEEK_BYTES // 4 and not (file.encoded or compression_of(file.path))
        for file in files[:_PEEK_FILES]
    )
    return seen, small and len(files) <= _PEEK_FILES


def _without_values(rows: Rows, read_plan: ReadPlan) -> ColumnTypes:
    """Return the columns that show no value. A declared type would hide that they may yet hold lists."""
    columns = {name: column for name, column in rows.columns.items() if name not in read_plan.options.lists}
    types = {name: column.type for name, column in columns.items() if isinstance(column, pa.Array)}
    return {name: kind for name, kind in types.items() if pa.types.is_null(leaf_type(kind))}


def _common_type(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    if first is None or second is None:
        return None
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return first
