"""Detecting a pandas index that a build would not read, because it has no name, but that holds data."""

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
_MAX_ITEMS, _MAX_LEVELS = 32, 3


def pickle_loses_index(stored: Any, levels: int = _MAX_LEVELS) -> bool:
    """Return whether a dump is, or has near its top, a DataFrame or Series with an index that is not read."""
    if isinstance(stored, Mapping | list | tuple):
        items = itertools.islice(stored.values() if isinstance(stored, Mapping) else stored, _MAX_ITEMS)
        return levels > 0 and any(pickle_loses_index(item, levels - 1) for item in items)
    with suppress(Refused):
        return not all(map(_is_row_numbers, unread_levels(stored)))
    return False


def parquet_loses_index(path: str) -> bool:
    """Return whether a file has an index without a name, or one that pandas keeps as a range in the footer."""
    # The reader reports a damaged file. The metadata that pandas writes may be malformed in any way.
    with open_seekable(path, b"PAR1") as file, suppress(pa.ArrowException, OSError, ValueError, AttributeError):
        schema = pq.read_schema(file)
        if any(re.fullmatch(r"__index_level_\d+__", name) for name in schema.names):
            return True
        ranges = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
        return any((each.get("name"), each.get("start"), each.get("step")) != (None, 0, 1) for each in ranges)
    return False


def _is_row_numbers(values: Any) -> bool:
    """Return whether an index is just 0, 1, 2, ..."""
    is_integers = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
    return not len(values) or (is_integers and np.array_equal(values, np.arange(len(values))))
