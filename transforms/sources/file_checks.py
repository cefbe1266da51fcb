"""Checks that only a whole file can decide, such as whether it lacks a column or field that the spec uses.

Each batch reports a `FileCheck` for its files. The build stops if one batch fails a file and no batch passes it.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import Indices, Mask, leaf_type, mask_of
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import ARROW_TYPES
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.input_files import InputFile, file_at, folder_clash_message, folder_values
from recordmill.transforms.sources.reader import FileCheck, ReadPlan, Rows, coalesce_advice


def absent_column_message(name: str, file: InputFile, read_plan: ReadPlan) -> str:
    """Return the error message for a file that lacks a column, with the spec change that allows it."""
    if name in folder_values(file.name):
        return folder_clash_message(name, file)
    dtype = leaf_type(read_plan.seen.get(name) or pa.null())
    dtype = pa.int64() if pa.types.is_integer(dtype) else dtype
    advice = coalesce_advice(name)
    for declared, known in ARROW_TYPES.items():
        if known == dtype and declared != "bytes":
            advice = f"declare it with `types: {{{name}: {declared}}}`"
    return f"the spec uses the column {name!r}, which this file lacks; if it is meant to be missing there, {advice}"


def check_expected_columns(rows: Rows, files: Sequence[InputFile], read_plan: ReadPlan) -> Iterator[FileCheck]:
    """Fail the files in which no row has an expected column. Rows with errors are not suspect."""
    if not rows.present:
        return
    valid = _rows_without_errors(rows)
    for name, present in rows.present.items():

        def describe(row: int, name: str = name) -> str:
            return absent_column_message(name, file_at(files, int(rows.position[row] >> LINE_BITS)), read_plan)

        yield from check_files(f"absence of {name}", rows.position, valid, present, describe, needs_whole_file=True)


def absent_field_message(path: FieldPath) -> str:
    """Return the error message for a file that lacks a nested field, with the spec change that allows it."""
    sql = ".".join(name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in path)
    return (
        f"the spec uses the field {sql}, which this file lacks; if it is meant to be missing there, write "
        f"`coalesce({sql})` where the steps first read it"
    )


def has_field(dtype: pa.DataType | None, names: Sequence[str]) -> bool:
    """Return whether a type has the nested field at the path `names`, which must be in lower case."""
    if dtype is None or not names:
        return dtype is not None
    fields = dtype if pa.types.is_struct(dtype) else ()
    return any(field.name.casefold() == names[0] and has_field(field.type, names[1:]) for field in fields)


def check_expected_fields(rows: Rows, read_plan: ReadPlan) -> Iterator[FileCheck]:
    """Fail the JSON files in which no object has an expected nested field. An explicit null counts as present."""
    for path in sorted(read_plan.expected_fields):
        column = rows.columns.get(path[0])
        if isinstance(column, pa.Array) and has_field(column.type, path[1:]):
            yield from _check_field(rows, column, path)


def _check_field(rows: Rows, column: pa.Array, path: FieldPath) -> list[FileCheck]:
    values = column
    for name in path[1:]:
        values = pc.struct_field(values, [field.name.casefold() for field in values.type].index(name))
    suspect, present = mask_of(column.is_valid()), mask_of(values.is_valid())
    topic, message = f"absence of {'.'.join(path)}", absent_field_message(path)
    checks = check_files(topic, rows.position, suspect, present, lambda _: message, needs_whole_file=True)
    if rows.originals is None or (present.any() and not any(check.message for check in checks)):
        return checks
    # Arrow holds a null and an absent field alike, so search the original text for explicit nulls.
    suspect = suspect & _rows_without_errors(rows)
    null = rf'"(?:{"|".join(map(re.escape, path[1:]))})"\s*:\s*null'
    is_null = mask_of(pc.match_substring_regex(rows.originals, null, ignore_case=True))[rows.original_index]
    return check_files(topic, rows.position, suspect, present | is_null, lambda _: message, needs_whole_file=True)


def _rows_without_errors(rows: Rows) -> Mask:
    valid = np.ones(len(rows.position), np.bool_)
    for row_error in rows.row_errors:
        valid[row_error.rows] = False
    return valid


def check_files(
    topic: str,
    position: Indices,
    suspect: Mask,
    passing: Mask,
    describe: Callable[[int], str],
    *,
    needs_whole_file: bool = False,
) -> list[FileCheck]:
    """Return a batch's results for a check that a file fails if it has a suspect row and no passing row.

    A pass is reported only for the batch's first and last files, since no other can have rows in another batch.

    Args:
        topic: The check's name.
        position: The position of each row.
        suspect: The rows that suggest that their file is misread.
        passing: The rows that prove that their file is read correctly.
        describe: Returns the error message for a suspect row.
        needs_whole_file: See `FileCheck`.
    """
    if not len(position):
        return []
    first, last = int(position[0] >> LINE_BITS), int(position[-1] >> LINE_BITS)
    if passing.all() or (first == last and passing.any()):
        return [FileCheck(first, topic), FileCheck(last, topic)]
    files = position >> LINE_BITS
    passed = np.unique(files[passing])
    rows = np.flatnonzero(suspect & ~np.isin(files, passed))
    rows = rows[np.diff(files[rows], prepend=-1) > 0]  # The first of each file.
    failures = [FileCheck(int(files[row]), topic, describe(row), needs_whole_file) for row in rows.tolist()]
    return [*failures, *(FileCheck(file, topic) for file in (first, last) if file in passed)]
