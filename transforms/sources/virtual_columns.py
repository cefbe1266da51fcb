"""Virtual columns, which come from a row's position: `_path`, `_line`, and `KEY` for each `KEY=VALUE` folder."""

import posixpath
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array, take
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.sources.input_files import (
    LINE_COLUMN,
    PATH_COLUMN,
    InputFile,
    folder_clash_message,
    folder_values,
)
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan


def available_virtual_columns(files: Sequence[InputFile]) -> ColumnTypes:
    """Return the virtual columns that at least one of the files has."""
    folders = dict.fromkeys(posixpath.dirname(file.name) for file in files if "=" in file.name)
    keys = {key: STRING for folder in folders for key in folder_values(f"{folder}/")}
    return keys | {PATH_COLUMN: STRING, LINE_COLUMN: pa.int64()}


def virtual_or_stored_column(
    name: str,
    stored: Cells | None,
    read_plan: ReadPlan,
    position: Indices,
    files: Sequence[InputFile],
    file_indices: Indices,
) -> Cells:
    """Return a virtual column, or the `stored` column of that name if the file turns out to have one.

    A stored column is accepted only if the source's columns were unknown before the build. Otherwise the files
    disagree, and `InputError` is raised. `file_indices` holds each row's index into `files`.
    """
    if stored is None or (isinstance(stored, pa.Array) and stored.null_count == len(stored)):
        return _virtual_column(name, position, files, file_indices)
    if read_plan.seen and len(position):
        row = pc.index(stored.is_valid(), True).as_py() if isinstance(stored, pa.Array) else 0
        raise InputError(folder_clash_message(name, files[file_indices[row]]), int(position[row]))
    return stored


def _virtual_column(name: str, position: Indices, files: Sequence[InputFile], file_indices: Indices) -> pa.Array:
    if name == LINE_COLUMN:
        return number_array(position & ((1 << LINE_BITS) - 1))
    if not len(file_indices):
        return pa.array([], STRING)
    first, last = int(file_indices.min()), int(file_indices.max())
    values = [
        file.relative_path if name == PATH_COLUMN else folder_values(file.name)[name]
        for file in files[first : last + 1]
    ]
    return take(pa.array([value and value.encode(errors="replace") for value in values], STRING), file_indices - first)


def file_outside_folders(name: str, files: Sequence[InputFile]) -> InputFile | None:
    """Return a file that is in no `name=VALUE` folder, or None if all files have the virtual column."""
    if name in (PATH_COLUMN, LINE_COLUMN):
        return None
    by_folder = {posixpath.dirname(file.name): file for file in files}
    return next((file for folder, file in by_folder.items() if name not in folder_values(f"{folder}/")), None)
