"""The columns of a source, and their types, are found here before the build."""

from collections.abc import Sequence

import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import FILE_COLUMN, ColumnTypes, ReadPlan, Rows
from recordmill.transforms.read.source import reader_for, to_batch
from recordmill.transforms.storage.streams import compression_of

_PEEK_BYTES = 256 << 10
_PEEK_FILES = 16


def peek_columns(read_plan: ReadPlan, files: Sequence[InputFile]) -> tuple[ColumnTypes, bool]:
    """Return the columns in the first rows, and whether those were all the rows."""
    reader = reader_for(read_plan, _PEEK_BYTES)
    seen: ColumnTypes = {}
    for file in files[:_PEEK_FILES]:
        found = reader.peek(file)
        if isinstance(found, Rows):
            found = {name: column.type for name, column in to_batch(found, read_plan, [file])[0].columns.items()}
        if found is None:
            continue
        if not reader.varying:
            return ({**found, FILE_COLUMN: STRING} if found else {}), False
        for name, kind in {**found, FILE_COLUMN: STRING}.items():
            seen[name] = _common_type(seen.get(name, kind), kind)
    small = all(file.size <= _PEEK_BYTES // 4 and not compression_of(file.path) for file in files[:_PEEK_FILES])
    return seen, small and len(files) <= _PEEK_FILES


def _common_type(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    if first is None or second is None:
        return None
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return first
