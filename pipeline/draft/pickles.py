"""How many columns a pickle holds, where it does not name them."""

import io
from collections.abc import Mapping

import numpy as np

from recordmill.pipeline.draft.writing import Entry
from recordmill.transforms.read.formats.pickle.dumps import Dumps, Loaded
from recordmill.transforms.read.formats.pickle.tables import is_column, unwrapped
from recordmill.transforms.read.reader import ReadPlan

_LISTED_COLUMNS = 8
"""A list of no more than this many long lists is taken for columns, not for rows."""


def pickle_options(path: str, read_plan: ReadPlan) -> list[Entry]:
    width = _Measured(path, 0, 0, read_plan).width()
    columns = [f"column_{number + 1}" for number in range(width)]
    return [Entry("columns", columns, "the file does not name its columns; rename them here")] if width else []


class _Measured(Dumps):
    def width(self) -> int:
        """The number of parallel columns, or 0 if the dumps are tables."""
        return self._attempt(_width)


def _width(loaded: Loaded, _: io.BufferedReader) -> int:
    dump = next(loaded, (None,))[0]
    if not is_column(dump) or (isinstance(dump, np.ndarray) and dump.dtype.names):
        return 0
    if isinstance(dump, list) and any(isinstance(item, Mapping) for item in dump[:10]):
        return 0
    if later := sum(1 for _ in loaded):
        return 1 + later
    if isinstance(dump, tuple) or (isinstance(dump, list) and len(dump) <= _LISTED_COLUMNS):
        items = [unwrapped(item) for item in dump]
        lengths = {len(item) if is_column(item) else -1 for item in items}
        if len(lengths) == 1 and min(lengths) > (0 if isinstance(dump, tuple) else 10 * _LISTED_COLUMNS):
            return len(items)
    return 1
