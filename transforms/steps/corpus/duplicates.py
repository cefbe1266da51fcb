"""The second analysis of `near_dedupe`: each group of candidates goes to one worker, which compares them exactly."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting import dropped
from recordmill.transforms.kernels.arrays import canonical, items_of, list_array, number_array, numbers_of, take
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import KEY, integers_of, keys_of
from recordmill.transforms.steps.base.analysis import Analysis, Observation, PartialTables, TableAnalysis
from recordmill.transforms.steps.corpus import clusters, jaccard
from recordmill.transforms.steps.corpus.candidates import row_ids
from recordmill.transforms.steps.corpus.texts import compared_words, hash_texts

_HASH, _WORDS = "hash", "words"
_PARTIAL_BYTES, _GRAM_BYTES_IN_MEMORY = 4 << 20, 48 << 20


class FindDuplicates(TableAnalysis):
    """Find the rows to drop. The artifact has the `id`, `position` and `match` of each, sorted by id."""

    picks_rows = True
    activity = "Comparing duplicates"

    def __init__(self, step: str, candidates: Analysis, options: models.NearDedupe, at: Location, spec: Spec) -> None:
        super().__init__(step, f"duplicates-{at[1]}")
        self.requires, self._options, self._training_split = (candidates,), options, spec.training_split

    def select(self, batch: Batch, artifacts: Mapping[str, Any]) -> Batch:
        """Return the candidates, each with its group."""
        ids, groups = (integers_of(artifacts[self.requires[0].name], name) for name in ("id", "group"))
        own = row_ids(batch.position, *batch.child_indices)
        found = np.searchsorted(ids, own)
        is_candidate = found < len(ids)
        is_candidate[is_candidate] = ids[found[is_candidate]] == own[is_candidate]
        batch = batch.filter(is_candidate)
        return batch.with_hidden({KEY: number_array(groups[found[is_candidate]])})

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables | None:
        """Add a row for each candidate: its group as the key, the hash of its words, the words, and its rank."""
        if not len(batch):
            return earlier
        offsets, words = compared_words(batch.column(observation.columns[0].text))
        groups = numbers_of(batch.hidden[KEY], np.int64)
        hashes = combine(groups, hash_texts(offsets, words))
        # Of equal texts, only the first sends its words. The others send the empty list that is appended here.
        lists = list_array(np.append(offsets, offsets[-1]), number_array(words))
        rows, firsts = np.full(len(batch), len(batch)), np.unique(hashes, return_index=True)[1]
        rows[firsts] = firsts
        is_training = (batch.split == self._training_split).astype(np.int8)
        ranks = {
            f"rank {at}": number_array(component)
            for at, component in enumerate((is_training, batch.position, *batch.child_indices))
        }
        table = pa.table({KEY: batch.hidden[KEY], _HASH: number_array(hashes), _WORDS: take(lists, rows), **ranks})
        return (earlier or PartialTables(most_bytes=_PARTIAL_BYTES)).add(table)

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        """Return a link from each row to one row of its cluster."""
        held = []
        with tempfile.SpooledTemporaryFile(_GRAM_BYTES_IN_MEMORY, prefix="recordmill-") as file:
            texts = jaccard.CandidateTexts(file, self._options.ngram, self._options.similarity)
            for table in tables:
                offsets, words = items_of(canonical(table[_WORDS]))
                texts.add(keys_of(table), integers_of(table, _HASH), offsets, numbers_of(words, np.int64))
                # A view would keep the words in memory.
                held.append([column.to_numpy().copy() for column in table.drop_columns([KEY, _WORDS]).columns])
            hashes, *ranks = (np.concatenate(arrays) for arrays in zip(*held, strict=True))
            _, firsts, cluster = np.unique(texts.clusters(hashes), return_index=True, return_inverse=True)
        pairs = np.stack([np.arange(len(hashes)), firsts[cluster]])
        return clusters.links_table([component[pairs[:, pairs[0] != pairs[1]]] for component in ranks])

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        _, *positions = clusters.join_clusters(reduced, self.name)
        ids, kept = (row_ids(*(component[end] for component in positions)) for end in (0, 1))
        in_source_order = sort_order(*(component[0] for component in positions))
        shown = in_source_order[np.sort(np.unique(kept[in_source_order], return_index=True)[1])[: dropped.PAIRS_SHOWN]]
        order = sort_order(ids)
        table = pa.table({"id": ids[order], "position": positions[0][0][order], "match": positions[0][1][order]})
        return table.replace_schema_metadata({"shown": json.dumps(np.stack([ids[shown], kept[shown]], 1).tolist())})
