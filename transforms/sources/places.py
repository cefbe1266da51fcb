"""Some columns tell where a row lies: `_path`, `_line`, and `KEY` for each folder that is named `KEY=VALUE`."""

import posixpath
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array, take
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.sources.parts import LINE_COLUMN, PATH_COLUMN, InputFile, clashing_folder, folder_values
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan


def offered_columns(files: Sequence[InputFile]) -> ColumnTypes:
    """Return the columns that the places of these files can give."""
    folders = dict.fromkeys(posixpath.dirname(file.name) for file in files if "=" in file.name)
    keys = {key: STRING for folder in folders for key in folder_values(f"{folder}/")}
    return keys | {PATH_COLUMN: STRING, LINE_COLUMN: pa.int64()}


def own_or_placed(
    name: str, own: Cells | None, read_plan: ReadPlan, position: Indices, files: Sequence[InputFile], which: Indices
) -> Cells:
    """Return a column from the rows' places, or the file's own if the head of the input could not show that it has one.

    `which` is the index in `files` of each row's file.
    """
    if own is None or (isinstance(own, pa.Array) and own.null_count == len(own)):
        return place_column(name, position, files, which)
    if read_plan.seen and len(position):
        row = pc.index(own.is_valid(), True).as_py() if isinstance(own, pa.Array) else 0
        raise InputError(clashing_folder(name, files[which[row]]), int(position[row]))
    return own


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
