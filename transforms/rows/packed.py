"""A packed row holds parts of many source rows, in an order of its own.

Its `position` is therefore only its place among the packed rows. A note keeps the position of the first source row in
it, which is the one to show to users.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import is_list, items_of, numbers_of, take
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.shared import unshare

FIRST_ROW = "first row"


def at_source(batch: Batch) -> Batch:
    """Return the batch with positions that name a file and a line. Its rows can still be told apart by their places."""
    if FIRST_ROW not in batch.notes:
        return batch
    position = numbers_of(_first_items(unshare(batch.notes[FIRST_ROW])), np.int64)
    return replace(batch, position=position, fan=(batch.position, *batch.fan), origin_depth=batch.origin_depth + 1)


def _first_items(note: pa.Array) -> pa.Array:
    """Undo the lists that a later `group` or `window` has made of the note."""
    while is_list(note.type):
        offsets, items = items_of(note)
        note = take(items, offsets[:-1])
    return note
