"""The first analysis of `near_dedupe`: MinHash finds the groups of rows that may hold duplicates."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location
from recordmill.transforms.kernels.arrays import Indices, number_array, numbers_of
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import KEY, concat, integers_of, keys_of
from recordmill.transforms.steps.base.analysis import Observation, TableAnalysis
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.corpus import clusters, minhash
from recordmill.transforms.steps.corpus.texts import compared_words

_SKETCH, _SKETCH_BYTES = "sketch", 8 * minhash.SKETCH_WORDS
_KEYS_AT_ONCE = 1 << 17


def row_ids(*full_position: Indices) -> Indices:
    """Return a hash of each row's position and its indices within the fan-outs."""
    return combine(0, *full_position)


@dataclass
class _PartialSignatures:
    """A worker's partial result: the signatures and ids of its latest rows."""

    signatures: list[minhash.Signatures] = field(default_factory=list)
    ids: list[Indices] = field(default_factory=list)
    size: int = 0

    @property
    def is_large(self) -> bool:
        return self.size >= _KEYS_AT_ONCE

    def table(self) -> pa.Table:
        """Return a row for each band of each distinct signature. Equal signatures also share one extra key."""
        keys = np.concatenate([each.keys for each in self.signatures])
        sketches = np.concatenate([each.sketches for each in self.signatures])
        ids, hashes = np.concatenate(self.ids), combine(0, *keys.T, *sketches.T)
        order = sort_order(hashes)
        offsets = run_offsets(hashes[order])
        firsts, sizes = order[offsets[:-1]], np.diff(offsets)
        copies = order[np.repeat(sizes > 1, sizes)]
        copy_keys = np.repeat(combine(1, ids[firsts[sizes > 1]]), sizes[sizes > 1])
        rows = np.concatenate([np.repeat(firsts, keys.shape[1]), copies])
        content = pa.py_buffer(sketches.view(f"V{_SKETCH_BYTES}").reshape(-1).view(np.uint8))
        column = pa.Array.from_buffers(pa.binary(_SKETCH_BYTES), len(sketches), [None, content])
        table = pa.table({_SKETCH: column, "id": number_array(ids)})
        return table.take(rows).append_column(KEY, number_array(np.concatenate([keys[firsts].reshape(-1), copy_keys])))


class FindCandidates(TableAnalysis):
    """Group similar rows. The artifact has the `id` and `group` of each row that resembles another, sorted by id."""

    picks_rows = True
    activity = "Finding duplicates"

    def __init__(self, step: str, options: models.NearDedupe, at: Location) -> None:
        super().__init__(f"{step} candidates", f"candidates-{at[1]}")
        self._step, self._options = step, options
        self._width = minhash.band_width(options.similarity)

    def partial(self, batch: Batch, observation: Observation, earlier: _PartialSignatures | None) -> _PartialSignatures:
        offsets, words = compared_words(batch.column(observation.columns[0].text))
        found = minhash.signatures(offsets, words, self._options.ngram, self._width)
        result = earlier or _PartialSignatures()
        result.signatures.append(found)
        result.ids.append(row_ids(batch.position, *batch.child_indices)[found.rows])
        result.size += found.keys.size
        return result

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        held: list[pa.Table] = []
        for table in tables:
            held.append(table)
            # Only the bucket of a single key can be so large.
            if sum(map(len, held)) > clusters.MAX_DROPPED and np.ptp(keys_of(table)) == 0:
                raise clusters.too_many_rows_error(self._step)
        table = concat(held)
        if not len(table):
            return table
        sketches = numbers_of(table[_SKETCH].chunk(0), f"V{_SKETCH_BYTES}").view(np.int64).reshape(len(table), -1)
        pairs = clusters.find_links(keys_of(table), sketches, minhash.max_differences(self._options.similarity))
        return clusters.links_table([integers_of(table, "id")[pairs]])

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        others, groups = clusters.join_clusters(reduced, self._step)[0]
        firsts = np.unique(groups)
        ids, groups = np.append(others, firsts), np.append(groups, firsts)
        order = sort_order(ids)
        return pa.table({"id": ids[order], "group": groups[order]})
