"""A mergeable summary of strings or bytes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.statistics import Frequency
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.stats.numbers import COMMONEST
from recordmill.transforms.stats.sketches import DistinctKeys
from recordmill.transforms.text.table import TokenTable

_MAX_SHOWN = 200
"""How many characters of a frequent string are shown."""


class StringSummary:
    """Counts of strings or bytes.

    Strings are counted exactly until there are too many. From then on the rare ones are pruned from time to time, and
    the counts of the most frequent are lower bounds. Bytes, such as images, are only hashed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.values = self.bytes = 0
        self.distinct: Any = DistinctKeys(capacity)
        self.table = TokenTable()
        self.pruned = False

    def __getstate__(self) -> dict[str, Any]:
        # Once pruned, the result cannot be exact, so the rare strings need not be pickled.
        if self.pruned and isinstance(self.distinct, DistinctKeys):
            self._prune()
        return self.__dict__

    def add(self, values: pa.Array) -> None:
        if not len(values):
            return
        spans = Spans.of(values)
        self.values += len(values)
        self.bytes += int(spans.ends[-1] - spans.starts[0])
        if values.type == STRING:
            self._count(spans)
        else:
            self.distinct.add(hash_spans(spans))

    def merge(self, other: "StringSummary") -> None:
        self.values += other.values
        self.bytes += other.bytes
        self.pruned |= other.pruned
        self.distinct.merge(other.distinct)
        self._count(other.table.spans, other.table.values)

    def shrink(self, seed: int) -> None:
        """Shrink the summary for storage. Afterwards it can only be merged into another."""
        if self.pruned or self.table.nbytes > 64 * self.capacity:
            self._prune()
        self.distinct = self.distinct.to_stored()

    def categories(self) -> list[str] | None:
        """Return the distinct strings, or None if there are many."""
        return None if self.pruned or self.table.size > self.capacity else self.table.tokens.to_pylist()

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `Distribution`."""
        fields: dict[str, Any] = {
            "values": self.values,
            "mean_bytes": self.bytes / self.values if self.values else None,
        }
        if self.table.size:
            counts = pa.table({"value": self.table.tokens, "count": number_array(self.table.values)})
            top = pc.select_k_unstable(counts, COMMONEST, [("count", "descending"), ("value", "ascending")])
            rows = counts.take(top).to_pylist()
            fields["commonest"] = [Frequency(value=row["value"][:_MAX_SHOWN], count=row["count"]) for row in rows]
            if not self.pruned:
                return {**fields, "distinct": self.table.size}
        self.distinct.add(hash_spans(self.table.spans))
        approximate = [*([] if self.distinct.exact else ["distinct"]), *(["commonest"] if self.pruned else [])]
        return {**fields, "distinct": min(self.distinct.estimate(), self.values), "approximate": approximate}

    def _count(self, *strings: Any) -> None:
        self.table.add(*strings)
        if self.table.size > 16 * self.capacity or self.table.nbytes > 2048 * self.capacity:
            self._prune()

    def _prune(self) -> None:
        table = self.table
        hashes = hash_spans(table.spans)
        self.distinct.add(hashes)
        kept = _most_frequent(table.values, hashes, self.capacity // 4)
        sizes = np.cumsum(table.spans.ends[kept] - table.spans.starts[kept])
        kept = kept[: max(np.searchsorted(sizes, 512 * self.capacity), 1)]
        self.table, self.pruned = TokenTable(table.spans[kept], table.values[kept], capacity=table.size), True


def _most_frequent(counts: Indices, hashes: Indices, size: int) -> Indices:
    """Return the indices of the `size` largest counts, largest first. Hashes break ties."""
    ranks = -(np.minimum(counts, 2**38) << 24 | hashes & 0xFFFFFF)
    best = np.argpartition(ranks, size)[:size] if len(ranks) > size else np.arange(len(ranks))
    return best[np.argsort(ranks[best])]
