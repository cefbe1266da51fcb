"""A used column that a whole file lacks is refused, unless the spec declares that it may be missing."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.read.doubts import Doubt, weigh
from recordmill.transforms.read.parts import InputFile, clashing_folder, file_at, folder_values
from recordmill.transforms.read.reader import ReadPlan, Rows, coalescing
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.rows.cells.convert import ARROW_TYPES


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
