"""Numbering the rows of a PCollection. The order depends only on their content, never on the runner or bundles."""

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


def key_by_content(table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yield a table in pieces of bounded size for the shuffle, keyed by a hash of each row."""
    columns = {name: canonical(table[name]) for name in table.column_names}
    batch = Batch(columns, np.arange(len(table)), np.zeros(len(table), np.int64))
    for piece in batch.slices(batch.row_sizes()) if len(batch) else ():
        yield ROWS, keyed(piece.to_table(), hash_named(piece.columns, len(piece)))


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the columns of all the schemas, sorted by name, each with a type that holds all its values."""
    tables = [schema.empty_table() for schema in schemas]
    return pa.schema(sorted(concat(tables).schema, key=lambda field: field.name))


def number_rows(buckets: Iterable[Bucket], first: int, schema: pa.Schema) -> Iterator[Batch]:
    """Yield the rows of some shuffle buckets in order, with consecutive positions from `first`."""
    for bucket in buckets:
        # Only copies of one row can overfill a bucket, and their order does not matter.
        for table in bucket.tables(ROWS) if bucket.single_key else [bucket.table(ROWS)]:
            table = concat([schema.empty_table(), table])
            rows = Batch.from_table(table)
            rows = rows.take(_content_order(rows, keys_of(table)))
            rows = Batch(rows.columns, first + np.arange(len(rows)), rows.split)
            first += len(rows)
            yield from rows.slices(rows.row_sizes())


def _content_order(rows: Batch, hashes: Indices) -> Indices:
    """Return the indices that sort rows by hash and, where different rows collide, by their `repr`."""
    order = sort_order(hashes)
    tied = np.flatnonzero(np.diff(hashes[order]) == 0)
    differs = np.zeros(len(tied), np.bool_)
    for column in rows.columns.values() if len(tied) else ():
        differs |= ~equal_values(take(column, order[tied]), take(column, order[tied + 1]))
    if not differs.any():
        return order
    colliding = np.flatnonzero(np.isin(hashes, hashes[order[tied[differs]]]))
    texts = [repr(row) for row in pa.table(rows.take(colliding).columns).to_pylist()]
    ranks = np.zeros(len(rows), np.int64)
    ranks[colliding] = np.unique(texts, return_inverse=True)[1]
    return sort_order(hashes, ranks)
