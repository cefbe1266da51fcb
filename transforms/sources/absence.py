"""A used column or field that a whole file lacks is refused, unless the spec declares that it may be missing."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import Mask, leaf_type, mask_of
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import ARROW_TYPES
from recordmill.transforms.sources.doubts import Doubt, weigh
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.parts import InputFile, clashing_folder, file_at, folder_values
from recordmill.transforms.sources.reader import ReadPlan, Rows, coalescing


def absent_column(name: str, file: InputFile, read_plan: ReadPlan) -> str:
    """Say that a file lacks a column, and which line accepts that."""
    if name in folder_values(file.name):
        return clashing_folder(name, file)
    kind = leaf_type(read_plan.seen.get(name) or pa.null())
    kind = pa.int64() if pa.types.is_integer(kind) else kind
    advice = coalescing(name)
    for declared, known in ARROW_TYPES.items():
        if known == kind and declared != "bytes":
            advice = f"declare it with `types: {{{name}: {declared}}}`"
    return f"the spec uses the column {name!r}, which this file lacks; if it is meant to be missing there, {advice}"


def doubt_absence(rows: Rows, files: Sequence[InputFile], read_plan: ReadPlan) -> Iterator[Doubt]:
    """Doubt the files in which no row has an expected key. A row that is rejected anyway shows nothing."""
    if not rows.present:
        return
    sound = np.ones(len(rows.position), np.bool_)
    for fault in rows.faults:
        sound[fault.rows] = False
    for name, present in rows.present.items():

        def describe(row: int, name: str = name) -> str:
            return absent_column(name, file_at(files, int(rows.position[row] >> LINE_BITS)), read_plan)

        yield from weigh(f"absence of {name}", rows.position, sound, present, describe, needs_whole_file=True)


def absent_field(path: FieldPath) -> str:
    """Say that a file lacks a nested field, and what accepts that."""
    sql = ".".join(name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in path)
    return (
        f"the spec uses the field {sql}, which this file lacks; if it is meant to be missing there, write "
        f"`coalesce({sql})` where the steps first read it"
    )


def has_field(kind: pa.DataType | None, names: Sequence[str]) -> bool:
    """Return whether a type has a field, by the lower-case names of the objects that lead to it."""
    if kind is None or not names:
        return kind is not None
    fields = kind if pa.types.is_struct(kind) else ()
    return any(field.name.casefold() == names[0] and has_field(field.type, names[1:]) for field in fields)


def doubt_json_fields(rows: Rows, read_plan: ReadPlan) -> Iterator[Doubt]:
    """Doubt the files whose objects never have an expected field. One that is written as null is there."""
    for path in sorted(read_plan.expected_fields):
        column = rows.columns.get(path[0])
        if not (isinstance(column, pa.Array) and has_field(column.type, path[1:])):
            continue
        values = column
        for name in path[1:]:
            values = pc.struct_field(values, [field.name.casefold() for field in values.type].index(name))
        suspect, present = mask_of(column.is_valid()), mask_of(values.is_valid())

        def weighed(suspect: Mask, present: Mask, path: FieldPath = path) -> list[Doubt]:
            topic, message = f"absence of {'.'.join(path)}", absent_field(path)
            return weigh(topic, rows.position, suspect, present, lambda _: message, needs_whole_file=True)

        doubts = weighed(suspect, present)
        if rows.originals is not None and (not present.any() or any(doubt.message for doubt in doubts)):
            suspect = suspect.copy()
            for fault in rows.faults:
                suspect[fault.rows] = False
            null = rf'"(?:{"|".join(map(re.escape, path[1:]))})"\s*:\s*null'
            is_null = mask_of(pc.match_substring_regex(rows.originals, null, ignore_case=True))[rows.origin]
            doubts = weighed(suspect, present | is_null)
        yield from doubts
