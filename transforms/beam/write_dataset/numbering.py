"""Rows that have no order get one here. It follows from their content, so no runner or bundling can change it."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, canonical, take
from recordmill.transforms.kernels.hashing import hash_named
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import concat, keys_of
from recordmill.transforms.steps.base.keys import ROWS, equal_values, keyed


def keyed_by_content(table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yield a table as bounded inputs of the exchange."""
    columns = {name: canonical(table[name]) for name in table.column_names}
    batch = Batch(columns, np.arange(len(table)), np.zeros(len(table), np.int64))
    for piece in batch.slices(batch.row_sizes()) if len(batch) else ():
        yield ROWS, keyed(piece.to_table(), hash_named(piece.columns, len(piece)))


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the columns of all the schemas, sorted by name, each with a type that holds all its values."""
    tables = [schema.empty_table() for schema in schemas]
    return pa.schema(sorted(concat(tables).schema, key=lambda field: field.name))


def numbered(buckets: Iterable[Bucket], first: int, schema: pa.Schema) -> Iterator[Batch]:
    """Yield the rows of one output of the exchange, with positions that run from `first` without a gap."""
    for bucket in buckets:
        # Only copies of one row can overfill a bucket, and their order does not matter.
        for table in bucket.tables(ROWS) if bucket.single_key else [bucket.table(ROWS)]:
            table = concat([schema.empty_table(), table])
            rows = Batch.from_table(table)
            rows = rows.take(_order(rows, keys_of(table)))
            rows = Batch(rows.columns, first + np.arange(len(rows)), rows.split)
            first += len(rows)
            yield from rows.slices(rows.row_sizes())


def _order(rows: Batch, hashes: Indices) -> Indices:
    """Sort by hash and, where rows that differ share one, by how they are spelled."""
    order = sort_order(hashes)
    tied = np.flatnonzero(np.diff(hashes[order]) == 0)
    differs = np.zeros(len(tied), np.bool_)
    for column in rows.columns.values() if len(tied) else ():
        differs |= ~equal_values(take(column, order[tied]), take(column, order[tied + 1]))
    if not differs.any():
        return order
    clashing = np.flatnonzero(np.isin(hashes, hashes[order[tied[differs]]]))
    spellings = [repr(row) for row in pa.table(rows.take(clashing).columns).to_pylist()]
    ranks = np.zeros(len(rows), np.int64)
    ranks[clashing] = np.unique(spellings, return_inverse=True)[1]
    return sort_order(hashes, ranks)
