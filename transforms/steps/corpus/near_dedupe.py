"""This is the `near_dedupe` step. An analysis finds the rows to drop, and later passes drop them by their places."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recordmill.schemas import corpus_steps
from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting import dropped
from recordmill.transforms.exchange.runs import KEY, concat, keys_of
from recordmill.transforms.kernels.arrays import Indices, number_array, numbers_of
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.steps.analysis import Observation, TableAnalysis
from recordmill.transforms.steps.corpus import clusters, minhash
from recordmill.transforms.steps.corpus.excerpts import excerpt_of
from recordmill.transforms.steps.corpus.placement import check_before_packing
from recordmill.transforms.steps.keys import run_offsets
from recordmill.transforms.steps.step import Context, RowEffect, Step
from recordmill.transforms.text.word_hashes import word_hashes

_SKETCH, _SKETCH_BYTES = "sketch", 8 * minhash.SKETCH_WORDS
_KEYS_AT_ONCE = 1 << 17


class NearDedupe(Step):
    """Filters all but one row of each cluster of nearly equal texts."""

    effect = RowEffect.FEWER
    is_always_run = needs_splits = takes_shared = True

    def __init__(self, options: corpus_steps.NearDedupe, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        check_before_packing(at, spec)
        self.reads = (ColumnUse.column(options.from_, *at, "from"),)
        self.analyses = (FindDuplicates(self.stage.name, options, at, spec),)
        self.artifacts = (self.stage.name,)
        self.observations = (Observation(self.stage.name, self.reads),)

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if not len(batch):
            word_hashes(unshare(batch.column(self.options.from_)))  # This checks the column's type.
        table, ids = context.artifacts[self.stage.name], _row_ids(batch.position, *batch.fan)
        if not len(table):
            yield batch
            return
        known, positions, matches = (column.to_numpy() for column in table.columns)
        found = np.searchsorted(known, ids).clip(max=len(known) - 1)
        is_dropped = (known[found] == ids) & (positions[found] == batch.position)
        if context.makes_records:
            dropped.note_rows(context.counter, self.stage, batch.position[is_dropped], matches[found[is_dropped]])
            self._show(batch, ids, json.loads(table.schema.metadata[b"shown"]), context)
        yield context.counter.sift(self.stage, batch, ~is_dropped)

    def _show(self, batch: Batch, ids: Indices, pairs: list[list[int]], context: Context) -> None:
        """Send the texts of the few pairs that the report shows, as far as they are in this batch."""
        for number, pair in enumerate(pairs):
            for side, wanted in zip(dropped.SIDES, pair, strict=True):
                for row in np.flatnonzero(ids == wanted).tolist():
                    text = excerpt_of(batch.column(self.options.from_)[row].as_py())
                    dropped.note_text(context.counter, self.stage, [number], side, int(batch.position[row]), text)


@dataclass
class _Signed:
    """Holds the signatures of a worker's latest rows."""

    signatures: list[minhash.Signatures] = field(default_factory=list)
    ranks: list[list[np.ndarray]] = field(default_factory=list)
    size: int = 0

    @property
    def is_large(self) -> bool:
        return self.size >= _KEYS_AT_ONCE

    def table(self) -> pa.Table:
        """Return a row for each band of each distinct signature. Equal ones meet under one more key."""
        keys = np.concatenate([each.keys for each in self.signatures])
        sketches = np.concatenate([each.sketches for each in self.signatures])
        ranks = [np.concatenate(parts) for parts in zip(*self.ranks, strict=True)]
        names = combine(0, *keys.T, *sketches.T)
        order = sort_order(names)
        offsets = run_offsets(names[order])
        firsts, sizes = order[offsets[:-1]], np.diff(offsets)
        copies = order[np.repeat(sizes > 1, sizes)]
        meeting = np.repeat(combine(1, *(part[firsts[sizes > 1]] for part in ranks[1:])), sizes[sizes > 1])
        rows = np.concatenate([np.repeat(firsts, keys.shape[1]), copies])
        content = pa.py_buffer(sketches.view(f"V{_SKETCH_BYTES}").reshape(-1).view(np.uint8))
        column = pa.Array.from_buffers(pa.binary(_SKETCH_BYTES), len(sketches), [None, content])
        signed = pa.table({_SKETCH: column, **{f"rank {at}": number_array(part) for at, part in enumerate(ranks)}})
        return signed.take(rows).append_column(KEY, number_array(np.concatenate([keys[firsts].reshape(-1), meeting])))


class FindDuplicates(TableAnalysis):
    """The artifact has a row for each one to drop, in the order of their ids, with the position of its match."""

    picks_rows = True
    activity = "Finding duplicates"

    def __init__(self, name: str, options: corpus_steps.NearDedupe, at: Location, spec: Spec) -> None:
        super().__init__(name, f"duplicates-{at[1]}")
        self._ngram, self._training = options.ngram, spec.fitting_split
        self._width = minhash.band_width(options.similarity)
        self._most_differences = minhash.most_differences(options.similarity)

    def partial(self, batch: Batch, observation: Observation, earlier: _Signed | None) -> _Signed:
        offsets, words = word_hashes(batch.column(observation.columns[0].text))
        found, signed = minhash.signatures(offsets, words, self._ngram, self._width), earlier or _Signed()
        is_training = (batch.split == (self._training or 0)).astype(np.int8)
        signed.signatures.append(found)
        signed.ranks.append([part[found.rows] for part in (is_training, batch.position, *batch.fan)])
        signed.size += found.keys.size
        return signed

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        held: list[pa.Table] = []
        for table in tables:
            held.append(table)
            # Only the bucket of a single key can be so large.
            if sum(map(len, held)) > clusters.MOST_DROPPED and np.ptp(keys_of(table)) == 0:
                raise clusters.too_many(self.name)
        table = concat(held)
        if not len(table):
            return table
        sketches = numbers_of(table[_SKETCH].chunk(0), f"V{_SKETCH_BYTES}").view(np.int64).reshape(len(table), -1)
        pairs = clusters.find_links(keys_of(table), sketches, self._most_differences)
        return clusters.links_table([part.to_numpy()[pairs] for part in table.drop_columns([KEY, _SKETCH]).columns])

    def finish(self, parts: Iterable[pa.Table]) -> pa.Table:
        _, *places = clusters.join_clusters(parts, self.name)
        ids, kept = (_row_ids(*(part[side] for part in places)) for side in (0, 1))
        in_source_order = sort_order(*(part[0] for part in places))
        shown = in_source_order[np.sort(np.unique(kept[in_source_order], return_index=True)[1])[: dropped.SHOWN]]
        order = sort_order(ids)
        table = pa.table({"id": ids[order], "position": places[0][0][order], "match": places[0][1][order]})
        return table.replace_schema_metadata({"shown": json.dumps(np.stack([ids[shown], kept[shown]], 1).tolist())})


def _row_ids(*place: Indices) -> Indices:
    return combine(0, *place)
