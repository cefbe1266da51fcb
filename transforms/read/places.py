"""Some columns tell where a row lies: `_path`, `_line`, and `KEY` for each folder that is named `KEY=VALUE`."""

import posixpath
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array, take
from recordmill.transforms.read.parts import LINE_COLUMN, PATH_COLUMN, InputFile, folder_values
from recordmill.transforms.read.reader import ColumnTypes, ReadPlan
from recordmill.transforms.read.registry import reader_class
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import Cells, describe_type


def offered_columns(files: Sequence[InputFile]) -> ColumnTypes:
    """Return the columns that the places of these files can give."""
    folders = dict.fromkeys(posixpath.dirname(file.name) for file in files if "=" in file.name)
    keys = {key: STRING for folder in folders for key in folder_values(f"{folder}/")}
    return keys | {PATH_COLUMN: STRING, LINE_COLUMN: pa.int64()}


def given_by_folders(names: Collection[str], files: Sequence[InputFile]) -> frozenset[str]:
    """Return those of some columns for which every file lies in a folder that is named `KEY=VALUE`."""
    keys = folder_values(files[0].name).keys() & set(names) if files else set()
    return frozenset(key for key in keys - {PATH_COLUMN, LINE_COLUMN} if not file_outside_folders(key, files))


def own_or_placed(
    name: str, own: Cells | None, read_plan: ReadPlan, position: Indices, files: Sequence[InputFile], which: Indices
) -> Cells:
    """Return a column as the file has it or, for the rows that lack it, as their places give it, in the plan's type.

    `which` is the index in `files` of each row's file.
    """
    if own is not None and not isinstance(own, pa.Array):
        return own
    is_placed = name in read_plan.from_places
    is_declared = name in read_plan.types or name in read_plan.options.lists
    has_gaps = own is None or (own.null_count > 0 and reader_class(read_plan.options.format).varying)
    if not has_gaps and (is_declared or not is_placed or not read_plan.seen):
        return own
    placed = place_column(name, position, files, which)
    kind = None if is_placed or is_declared else read_plan.seen.get(name)
    kind = placed.type if kind is None or pa.types.is_null(kind) else kind
    given: pa.Array = pa.nulls(len(position), kind) if own is None or own.null_count == len(own) else own
    try:
        if not has_gaps:
            return given.cast(kind)
        if given.null_count == len(given):
            return placed.cast(kind)
        return pc.coalesce(given.cast(kind), pc.if_else(given.is_null(), placed, None).cast(kind))
    except pa.ArrowException as error:
        raise InputError(
            f"{name!r} is {describe_type(given.type)} in some files and comes from the place of others, and the two do "
            f"not agree ({error}); the source's `types` can give them one type",
            int(position[0]),
        ) from None


def place_column(name: str, position: Indices, files: Sequence[InputFile], which: Indices) -> pa.Array:
    """Return one of the offered columns."""
    if name == LINE_COLUMN:
        return number_array(position & ((1 << LINE_BITS) - 1))
    if not len(which):
        return pa.array([], STRING)
    first, last = int(which.min()), int(which.max())
    values = [_value(name, file) for file in files[first : last + 1]]
    return take(pa.array([value and value.encode(errors="replace") for value in values], STRING), which - first)


def file_outside_folders(name: str, files: Sequence[InputFile]) -> InputFile | None:
    """Return a file that lies in no folder which gives the column, if there is one."""
    if name in (PATH_COLUMN, LINE_COLUMN):
        return None
    by_folder = {posixpath.dirname(file.name): file for file in files}
    return next((file for folder, file in by_folder.items() if name not in folder_values(f"{folder}/")), None)


def _value(name: str, file: InputFile) -> str | None:
    return file.relative_path if name == PATH_COLUMN else folder_values(file.name)[name]
