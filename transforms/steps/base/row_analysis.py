"""An analysis whose artifact lists some of the input's rows, such as the duplicates to drop.

An incremental build gives each partition only its own rows of that list, and converts it again only if they change.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, Mask, number_array
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import CHILD_INDEX, POSITION, Batch
from recordmill.transforms.shuffle.runs import concat, integers_of, take_rows
from recordmill.transforms.steps.base.analysis import Observation, PartialTables, TableAnalysis

ROW_ID = "id"
"""The column by which the artifact is sorted."""
MATCH = "match"
"""An optional column: the position of the row that each one is dropped for. The pairs are written to `dropped/`."""


class RowAnalysis(TableAnalysis):
    """Compares rows with one another, and lists some of them. Subclasses implement `summarize` and `reduce`.

    All its tables name their rows with the columns of `position_table`, which an incremental build renumbers. A step's
    output may depend on which rows are listed, but not on the list's other columns.
    """

    picks_rows = True
    partial_bytes: ClassVar[int] = 4 << 20
    """How much of the summaries `for_shuffle` gets at once."""
    selected_by: str | None = None
    """If it summarizes only the rows that another `RowAnalysis` lists, the name of that one."""

    def summarize(self, batch: Batch, observation: Observation) -> pa.Table:
        """Return what the comparison needs of a batch's rows, with their positions and a `KEY` column.

        An incremental build stores this table in the dataset, so it should be small, and hold hashes rather than text.
        """
        raise NotImplementedError

    def refresh(self, summaries: pa.Table, artifacts: Mapping[str, Any]) -> pa.Table:
        """Update what stored summaries took from the artifacts of an earlier build, and drop any no longer selected."""
        return summaries

    def for_shuffle(self, summaries: pa.Table) -> pa.Table:
        """Return the table to send to `reduce` for some summaries."""
        return summaries

    def listed_rows(self, reduced: Iterable[pa.Table]) -> Iterable[pa.Table]:
        """Return the rows to list, in any number of tables, given the results of `reduce`."""
        return reduced

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables | None:
        if not len(batch) or not len(summaries := self.summarize(batch, observation)):
            return earlier
        return (earlier or PartialTables(self.for_shuffle, self.partial_bytes)).add(summaries)

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        return index_rows(self.listed_rows(reduced))


class ManyKeysAnalysis(RowAnalysis):
    """Sends each summary under many keys. A row whose key is unique has no effect on `reduce`."""

    def shuffle_keys(self, summaries: pa.Table) -> Indices:
        """Return the keys under which these summaries may meet others."""
        raise NotImplementedError

    def for_shuffle(self, summaries: pa.Table, may_repeat: Callable[[Indices], Mask] | None = None) -> pa.Table:
        """Return the table to send to `reduce`, without those of the `shuffle_keys` that `may_repeat` rules out."""
        raise NotImplementedError


def position_table(position: Indices, *child_indices: Indices, **others: Indices) -> pa.Table:
    """Return a table that names some rows by their positions and their indices within the fan-outs."""
    children = {f"{CHILD_INDEX}{level}": index for level, index in enumerate(child_indices)}
    return pa.table({name: number_array(each) for name, each in {POSITION: position, **children, **others}.items()})


def full_positions(table: pa.Table) -> list[Indices]:
    """Invert `position_table`."""
    children = [name for name in table.column_names if name.startswith(CHILD_INDEX)]
    return [integers_of(table, name) for name in (POSITION, *children)]


def row_ids(*full_position: Indices) -> Indices:
    """Return a hash of each row's position and its indices within the fan-outs."""
    return combine(0, *full_position)


def index_rows(tables: Iterable[pa.Table]) -> pa.Table:
    """Join tables of rows into one that `find_rows` can search."""
    table = concat(list(filter(len, tables)) or [position_table(np.zeros(0, np.int64))])
    ids = row_ids(*full_positions(table))
    return take_rows(table.append_column(ROW_ID, number_array(ids)), sort_order(ids))


def find_rows(listed: pa.Table, position: Indices, *child_indices: Indices) -> tuple[Mask, Indices]:
    """Return which of some rows are listed, and the index in the list of each that is."""
    if not len(listed):
        return np.zeros(len(position), np.bool_), np.zeros(0, np.int64)
    ids, known = row_ids(position, *child_indices), integers_of(listed, ROW_ID)
    found = np.searchsorted(known, ids).clip(max=len(known) - 1)
    is_listed = (known[found] == ids) & (integers_of(listed, POSITION)[found] == position)
    return is_listed, found[is_listed]


def with_numbers(table: pa.Table, name: str, values: Indices) -> pa.Table:
    """Return a table with other values in one of its columns."""
    return table.set_column(table.schema.get_field_index(name), name, number_array(values))
