"""Drafting for pickles: where the data is, how many unnamed columns it has, and what is left out."""

import io
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recordmill.pipeline.draft import pandas_index
from recordmill.pipeline.draft.document import Entry
from recordmill.transforms.sources.formats.pickle.dumps import Dumps, Loaded
from recordmill.transforms.sources.formats.pickle.frames import Frame
from recordmill.transforms.sources.formats.pickle.tables import (
    extract_table,
    is_column,
    most_common_length,
    unwrap_or_none,
)
from recordmill.transforms.sources.formats.pickle.values import Converter, column_name
from recordmill.transforms.sources.reader import ReadPlan

_LISTED_COLUMNS = 8
"""A list of at most this many long lists is read as columns, not as rows."""
_MAX_ITEMS, _MAX_LEVELS = 32, 3
"""How many items of a tuple or dict, and how many levels deep, are searched for the data."""
_ALIKE_TABLES = 16
"""After this many dumps that are similar tables, the remaining dumps are assumed to be so too."""
_MAX_NAMED = 20


@dataclass(frozen=True)
class _Candidate:
    """A candidate for the data: rows found somewhere in a pickle."""

    rows: int
    width: int = 0
    """The number of parallel columns, or 0 for a table, whose columns have names."""
    at: tuple[int | str, ...] = ()
    """The keys and indices that lead to it."""
    left_out: tuple[str, ...] = ()
    names: frozenset[str] = frozenset()
    """A table's columns."""
    is_loose: bool = False
    """Whether it is a tuple of scalars. That is seldom the data, if the pickle holds anything else."""

    @property
    def cells(self) -> int:
        return 0 if self.is_loose else self.rows * (self.width or len(self.names))

    def nested_in(self, key: int | str, siblings: list[str]) -> "_Candidate":
        """Return the candidate as seen from its container, where it is under `key` and `siblings` are left out."""
        return replace(self, at=(key, *self.at), left_out=(*self.left_out, *siblings))


def pickle_options(path: str, read_plan: ReadPlan) -> tuple[list[Entry], list[str]]:
    """Return the source's entries, and notes on what is left out."""
    notes: list[str] = []

    def note_lost_index(loaded: Loaded) -> Loaded:
        for stored, converter in loaded:
            if not notes and pandas_index.pickle_loses_index(stored):
                notes.append(pandas_index.NOTE)
            yield stored, converter

    data = Dumps(path, 0, 0, read_plan).examine(lambda loaded, stream: _data_in_file(note_lost_index(loaded), stream))
    if data is None:
        return [], []
    entries = []
    if data.at:
        entries.append(Entry("at", list(data.at) if len(data.at) > 1 else data.at[0], "the largest part of the file"))
    if data.width:
        columns = [f"column_{number + 1}" for number in range(data.width)]
        entries.append(Entry("columns", columns, "the file does not name its columns; rename them here"))
    if not data.left_out:
        return entries, notes
    named, more = ", ".join(data.left_out[:_MAX_NAMED]), len(data.left_out) - _MAX_NAMED
    named += f" and {more:,} more" if more > 0 else ""
    return entries, [f"Left out, as no columns of these {data.rows:,} rows: {named}.", *notes]


def _data_in_file(loaded: Loaded, stream: io.BufferedReader) -> _Candidate | None:
    """Return the best candidate among a file's dumps, which may be pieces of one table or parallel columns."""
    found: list[_Candidate | None] = []
    for stored, converter in loaded:
        dump = unwrap_or_none(stored)
        is_only = not found and not stream.peek(1)
        if not is_only and is_column(dump) and not isinstance(dump, tuple) and not _is_table(dump):
            found.append(_Candidate(len(dump), 1))
        else:
            found.append(_data_in(dump, converter, _MAX_LEVELS))
        if len(found) == _ALIKE_TABLES and _are_tables_alike(found):
            break
    if len(found) < 2:
        return next(iter(found), None)
    if _are_tables_alike(found):
        left_out = dict.fromkeys(name for data in found if data for name in data.left_out)
        return _Candidate(sum(data.rows for data in found if data), left_out=tuple(left_out))
    if found[0] and all(data and (data.rows, data.width, data.at) == (found[0].rows, 1, ()) for data in found):
        return _Candidate(found[0].rows, len(found))
    return _largest(dict(enumerate(found)), "dump ")


def _are_tables_alike(found: list[_Candidate | None]) -> bool:
    """Return whether the dumps are pieces of one table, of which some may be empty."""
    filled = [data for data in found if data is None or data.rows]
    tables = [data for data in filled if data and not data.width and not data.at]
    return len(tables) == len(filled) and all(data.names & tables[0].names for data in tables)


def _data_in(value: Any, converter: Converter, levels: int) -> _Candidate | None:
    """Return the largest candidate in a value, which may be the value itself. Search `levels` deep."""
    if _is_table(value):
        return _describe_table(value, converter)
    if isinstance(value, Mapping):
        return _data_in_dict(value, converter, levels)
    if isinstance(value, tuple) or (isinstance(value, list) and len(value) <= _LISTED_COLUMNS):
        return _data_in_items(value, converter, levels)
    return _Candidate(len(value), 1) if is_column(value) else None


def _data_in_dict(value: Mapping[Any, Any], converter: Converter, levels: int) -> _Candidate | None:
    items = {column_name(key): unwrap_or_none(item) for key, item in value.items()}
    lengths = [len(item) for item in items.values() if is_column(item)]
    inner = _largest_item(items, "", converter, levels)
    # A key with a list is a candidate too, but is better read as one column among the others.
    if lengths and (inner is None or inner.rows <= most_common_length(lengths) or inner.rows in lengths):
        return _describe_table(value, converter)
    return inner


def _data_in_items(value: tuple[Any, ...] | list[Any], converter: Converter, levels: int) -> _Candidate:
    """Return the data of a tuple or a short list, whose items may be columns, rows, or things of different kinds."""
    items = [unwrap_or_none(item) for item in value]
    lengths = {len(item) if is_column(item) else 0 for item in items}
    least = 0 if isinstance(value, tuple) else 10 * _LISTED_COLUMNS
    if len(lengths) == 1 and min(lengths) > least and not any(_are_columns(item) for item in items):
        return _Candidate(min(lengths), len(items))
    if isinstance(value, tuple) or any(
        isinstance(item, Mapping) or _is_table(item) or _are_columns(item) for item in items
    ):
        found = _largest_item(dict(enumerate(items)), "item ", converter, levels)
        return found or _Candidate(len(value), 1, is_loose=True)
    return _Candidate(len(value), 1)


def _are_columns(value: Any) -> bool:
    """Return whether a value is a tuple of arrays or lists, such as the (x, y) of a split."""
    if not isinstance(value, tuple) or not 1 < len(value) <= _LISTED_COLUMNS:
        return False
    return all(is_column(item) and len(item) > len(value) for item in map(unwrap_or_none, value))


def _largest_item(items: Mapping[Any, Any], prefix: str, converter: Converter, levels: int) -> _Candidate | None:
    if not levels or len(items) > _MAX_ITEMS:
        return None
    return _largest({key: _data_in(item, converter, levels - 1) for key, item in items.items()}, prefix)


def _largest(candidates: Mapping[Any, _Candidate | None], prefix: str) -> _Candidate | None:
    """Return the first largest candidate. The others' keys, after `prefix`, are listed as left out."""
    filled = {key: data for key, data in candidates.items() if data}
    if not filled:
        return None
    best = max(filled, key=lambda key: filled[key].cells)
    return filled[best].nested_in(best, [f"{prefix}{key}" for key in candidates if key != best])


def _is_table(value: Any) -> bool:
    """Return whether a value is a DataFrame, a structured array, or dicts that are each a row."""
    if isinstance(value, Frame) or (isinstance(value, np.ndarray) and value.dtype.names):
        return True
    if not isinstance(value, list | tuple):
        return False
    dicts = [item for item in map(unwrap_or_none, value[:10]) if isinstance(item, Mapping)]
    if len(value) > _LISTED_COLUMNS or not dicts:
        return bool(dicts)
    share_keys = len(dicts) == len(value) == 1 or any(a.keys() & b.keys() for a, b in itertools.combinations(dicts, 2))
    hold_columns = all(is_column(unwrap_or_none(item)) for each in dicts for item in each.values())
    return share_keys and not (hold_columns and isinstance(value, tuple))


def _describe_table(value: Any, converter: Converter) -> _Candidate:
    table = extract_table(value, converter, "the pickle")
    if isinstance(value, Frame):
        keys = [key for key, _ in value.columns]
    elif isinstance(value, list | tuple):
        rows = (row for row in map(unwrap_or_none, value) if isinstance(row, Mapping))
        keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    else:
        keys = list(value) if isinstance(value, Mapping) else []
    left_out = tuple(name for name in map(column_name, keys) if name not in table)
    return _Candidate(max(map(len, table.values()), default=0), left_out=left_out, names=frozenset(table))
