"""A pandas index is read only if it has a name. One that holds more than the rows' numbers is worth a note."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recordmill.transforms.sources.formats.pickle.frames import unread_levels
from recordmill.transforms.sources.formats.pickle.safe import Refused
from recordmill.transforms.sources.formats.tables import open_seekable

NOTE = "Left out: a pandas index that is no column. To keep it, save the data after reset_index()."
_MOST_PARTS, _MOST_LEVELS = 32, 3


def pickle_loses_index(stored: Any, levels: int = _MOST_LEVELS) -> bool:
    """Return whether a dump is, or has near its top, a DataFrame or Series with an index that is not read."""
    if isinstance(stored, Mapping | list | tuple):
        parts = itertools.islice(stored.values() if isinstance(stored, Mapping) else stored, _MOST_PARTS)
        return levels > 0 and any(pickle_loses_index(part, levels - 1) for part in parts)
    with suppress(Refused):
        return not all(map(_numbers_rows, unread_levels(stored)))
    return False


def parquet_loses_index(path: str) -> bool:
    """Return whether a file has an index without a name, or one that pandas keeps as a range in the footer."""
    # The reader says what is wrong with a damaged file, and pandas' own notes may be of any form.
    with open_seekable(path, b"PAR1") as file, suppress(pa.ArrowException, OSError, ValueError, AttributeError):
        schema = pq.read_schema(file)
        if any(re.fullmatch(r"__index_level_\d+__", name) for name in schema.names):
            return True
        ranges = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
        return any((each.get("name"), each.get("start"), each.get("step")) != (None, 0, 1) for each in ranges)
    return False


def _numbers_rows(values: Any) -> bool:
    is_integers = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
    return not len(values) or (is_integers and np.array_equal(values, np.arange(len(values))))
