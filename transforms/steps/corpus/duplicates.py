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
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import KEY, integers_of, keys_of, take_rows
from recordmill.transforms.steps.base.analysis import Analysis, Observation
from recordmill.transforms.steps.base.row_analysis import (
    MATCH,
    ROW_ID,
    RowAnalysis,
    find_rows,
    full_positions,
    position_table,
    row_ids,
    with_numbers,
)
from recordmill.transforms.steps.corpus import clusters, jaccard
from recordmill.transforms.steps.corpus.candidates import GROUP
from recordmill.transforms.steps.corpus.texts import compared_words, hash_texts

_HASH, _WORDS, _IS_TRAINING, _MATCH_ID = "hash", "words", "is training", "match id"
_GRAM_BYTES_IN_MEMORY = 48 << 20


class FindDuplicates(RowAnalysis):
    """List the rows to drop, each with the row that its cluster keeps as its `MATCH`."""

    activity = "Comparing duplicates"

    def __init__(self, step: str, candidates: Analysis, options: models.NearDedupe, at: Location, spec: Spec) -> None:
        super().__init__(step, f"duplicates-{at[1]}")
        self.requires, self._options, self._training_split = (candidates,), options, spec.training_split
        self.selected_by = candidates.name

    def select(self, batch: Batch, artifacts: Mapping[str, Any]) -> Batch:
        """Return the candidates, each with its group."""
        candidates = artifacts[self.requires[0].name]
        is_candidate, found = find_rows(candidates, batch.position, *batch.child_indices)
        batch = batch.filter(is_candidate)
        return batch.with_hidden({KEY: number_array(integers_of(candidates, GROUP)[found])}) if len(batch) else batch

    def summarize(self, batch: Batch, observation: Observation) -> pa.Table:
        """Return a row for each candidate: its group as the key, the hashes of its words, and one hash of those."""
        offsets, words = compared_words(batch.column(observation.columns[0].text))
        hashes = hash_texts(offsets, words)
        # Of equal texts, only the first sends its words. The others send the empty list that is appended here.
        lists = list_array(np.append(offsets, offsets[-1]), number_array(words))
        rows, firsts = np.full(len(batch), len(batch)), np.unique(hashes, return_index=True)[1]
        rows[firsts] = firsts
        is_training = (batch.split == self._training_split).astype(np.int8)
        table = position_table(batch.position, *batch.child_indices, **{_HASH: hashes, _IS_TRAINING: is_training})
        return table.append_column(_WORDS, take(lists, rows)).append_column(KEY, batch.hidden[KEY])

    def refresh(self, summaries: pa.Table, artifacts: Mapping[str, Any]) -> pa.Table:
        """Give the candidates their new groups, which other partitions may have joined or divided."""
        candidates = artifacts[self.requires[0].name]
        is_candidate, found = find_rows(candidates, *full_positions(summaries))
        if not is_candidate.any():
            return summaries[:0]
        if not is_candidate.all():  # Equal texts are candidates together, so the one with the words stays.
            summaries = take_rows(summaries, np.flatnonzero(is_candidate))
        return with_numbers(summaries, KEY, integers_of(candidates, GROUP)[found])

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        """Return a link from each row to one row of its cluster."""
        held = []
        with tempfile.SpooledTemporaryFile(_GRAM_BYTES_IN_MEMORY, prefix="recordmill-") as file:
            texts = jaccard.CandidateTexts(file, self._options.ngram, self._options.similarity)
            for table in tables:
                offsets, words = items_of(canonical(table[_WORDS]))
                texts.add(keys_of(table), integers_of(table, _HASH), offsets, numbers_of(words, np.int64))
                columns = integers_of(table, _HASH), table[_IS_TRAINING].to_numpy(), *full_positions(table)
                held.append([column.copy() for column in columns])  # A view would keep the words in memory.
            hashes, *ranks = (np.concatenate(arrays) for arrays in zip(*held, strict=True))
            _, firsts, cluster = np.unique(texts.clusters(hashes), return_index=True, return_inverse=True)
        pairs = np.stack([np.arange(len(hashes)), firsts[cluster]])
        return clusters.links_table([component[pairs[:, pairs[0] != pairs[1]]] for component in ranks])

    def listed_rows(self, reduced: Iterable[pa.Table]) -> list[pa.Table]:
        rows, kept = zip(*clusters.join_clusters(reduced, self.name)[1:], strict=True)
        return [position_table(*rows, **{MATCH: kept[0], _MATCH_ID: row_ids(*kept)})]

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        """Return the list, with the ids of the pairs that the report shows in its metadata."""
        table = super().finish(reduced)
        if not len(table):
            return table
        ids, kept = integers_of(table, ROW_ID), integers_of(table, _MATCH_ID)
        in_source_order = sort_order(*full_positions(table))
        shown = in_source_order[np.sort(np.unique(kept[in_source_order], return_index=True)[1])[: dropped.PAIRS_SHOWN]]
        pairs = np.stack([ids[shown], kept[shown]], 1).tolist()
        return table.drop_columns(_MATCH_ID).replace_schema_metadata({"shown": json.dumps(pairs)})
