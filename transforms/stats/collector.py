"""Collection of statistics: each worker summarises its records, and the merged summaries are then described."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from recordmill.schemas.features import Feature
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Distribution, SplitStatistics, Statistics, TokenStatistics
from recordmill.schemas.steps.tokenize import ToIds
from recordmill.transforms.kernels.arrays import Indices, is_list, numbers_of
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.plan.passes import Repeats
from recordmill.transforms.records.encode.batches import EncodedRecords
from recordmill.transforms.records.encode.wire import FeatureValues
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.hidden_columns import (
    ROW_HASH,
    SOURCE_ROWS,
    count_truncated,
    flatten_hidden_column,
    text_ids_name,
    token_counts_name,
    unpack_token_counts,
)
from recordmill.transforms.stats.numbers import NumberSummary
from recordmill.transforms.stats.repeats import DistinctItems
from recordmill.transforms.stats.row_sample import RowSample, RowSampler, overlap
from recordmill.transforms.stats.strings import StringSummary
from recordmill.transforms.text.labels import may_hold_labels

SummaryKey = tuple[int, str, str]
"""A summary's split index, its kind ("rows", "sample", "features" or "tokenized"), and its feature or column."""
CATEGORIES = "categories"
"""The key, in a feature's description, of its distinct values if they are few and may be labels. Not stored."""
_TOKEN_ESTIMATES = ["total", "mean_length", "truncated_share", "unknown_share"]


class Summary(Protocol):
    """A summary of some values. Merging gives the same result in any order."""

    def merge(self, other: Self) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Return the statistics, as the fields of their model."""

    def shrink(self, seed: int) -> None:
        """Shrink the summary of a whole partition for storage. Afterwards it can only be merged into another."""


class _Rows:
    """Counts the records, and the distinct source rows behind them."""

    def __init__(self, repeats: Repeats) -> None:
        self.records = self.source_rows = 0
        self.distinct = None if repeats is Repeats.NEVER else DistinctItems(repeats)

    def add(self, rows: Batch) -> None:
        self.records += len(rows)
        hidden_column = rows.hidden.get(SOURCE_ROWS)
        if self.distinct is None:
            self.source_rows += len(rows) if hidden_column is None else len(_flat(hidden_column))
            return
        if hidden_column is None:
            owners = np.flatnonzero(np.diff(rows.position, prepend=-1))
            sources = rows.position[owners]
        else:
            sources, owners = flatten_hidden_column(hidden_column)
        self.source_rows += len(self.distinct.add(combine(0, sources), sources, rows.position[owners]))

    def merge(self, other: "_Rows") -> None:
        self.records += other.records
        self.source_rows += other.source_rows
        if self.distinct and other.distinct:
            self.distinct.merge(other.distinct)

    def shrink(self, seed: int) -> None:
        self.source_rows, self.distinct = self.describe()["source_rows"], None

    def describe(self) -> dict[str, Any]:
        held, weight = self.distinct.held() if self.distinct else ((), 1)
        return {
            "records": self.records,
            "source_rows": self.source_rows + round(len(held) * weight),
            "approximate": [] if weight == 1 else ["source_rows"],
        }


class FeatureSummary:
    """The summary of one feature in one split.

    Args:
        feature: The feature's options.
        stepped: Whether it is one of the `feature_lists`.
        capacity: The size of its sketches, from `sketch_capacity`.
        lists_categories: Whether `describe` should include `CATEGORIES`.
    """

    def __init__(self, feature: Feature, is_feature_list: bool, capacity: int, lists_categories: bool) -> None:
        self.lists_categories = lists_categories
        self.count = self.missing = self.defaulted = 0
        self.dtype = None if feature.value_type in ("string", "bytes") else feature.value_type
        self.values: Any = NumberSummary(capacity) if self.dtype else StringSummary(capacity)
        self.lengths = NumberSummary(capacity) if is_feature_list or feature.shape else None
        self.step_lengths = NumberSummary(capacity) if is_feature_list and -1 in feature.shape else None

    def add(self, values: FeatureValues, rows: int, defaulted: int, seed: int) -> None:
        count = rows if values.present is None else int(values.present.sum())
        self.count += count
        self.missing += rows - count
        self.defaulted += defaulted
        if self.dtype:
            self.values.add(numbers_of(values.items, self.dtype), seed)
        else:
            self.values.add(values.items)
        offsets = values.cells if values.steps is None else values.steps
        if self.lengths and offsets is not None:
            self.lengths.add(np.diff(offsets) if values.present is None else np.diff(offsets)[values.present], seed)
        if self.step_lengths and values.cells is not None:
            self.step_lengths.add(np.diff(values.cells), seed)

    def merge(self, other: "FeatureSummary") -> None:
        self.count += other.count
        self.missing += other.missing
        self.defaulted += other.defaulted
        self.values.merge(other.values)
        if self.lengths and other.lengths:
            self.lengths.merge(other.lengths)
        if self.step_lengths and other.step_lengths:
            self.step_lengths.merge(other.step_lengths)

    def shrink(self, seed: int) -> None:
        for summary in filter(None, (self.values, self.lengths, self.step_lengths)):
            summary.shrink(seed)

    def describe(self) -> dict[str, Any]:
        lengths = self.lengths and Distribution(**self.lengths.describe())
        step_lengths = self.step_lengths and Distribution(**self.step_lengths.describe())
        counts = {"count": self.count, "missing": self.missing, "defaulted": self.defaulted}
        categories = self.values.categories() if self.lists_categories else None
        return {
            **counts,
            **self.values.describe(),
            "lengths": lengths,
            "step_lengths": step_lengths,
            CATEGORIES: categories,
        }


class _Tokenized:
    """The summary of the texts behind a column of ids."""

    def __init__(self, step: ToIds, drops_unknown: bool, capacity: int, repeats: Repeats) -> None:
        self.step, self.drops_unknown = step, drops_unknown
        self.lengths = NumberSummary(capacity)
        self.total = self.unknown = self.truncated = self.longest = 0
        self.distinct = None if repeats is Repeats.NEVER else DistinctItems(repeats)

    def add(self, rows: Batch, seed: int) -> None:
        hidden_column = rows.hidden[token_counts_name(self.step.to)]
        if self.distinct is None:
            self._count(_flat(hidden_column), seed)
            return
        token_counts, owners = flatten_hidden_column(hidden_column)
        self.longest = max(self.longest, int(unpack_token_counts(token_counts)[0].max(initial=0)))
        text_ids = flatten_hidden_column(rows.hidden[text_ids_name(self.step.to)])[0]
        self._count(self.distinct.add(text_ids, token_counts, rows.position[owners]), seed)

    def merge(self, other: "_Tokenized") -> None:
        self.lengths.merge(other.lengths)
        self.total += other.total
        self.unknown += other.unknown
        self.truncated += other.truncated
        self.longest = max(self.longest, other.longest)
        if self.distinct and other.distinct:
            self.distinct.merge(other.distinct)

    def shrink(self, seed: int) -> None:
        if self.distinct:  # Within a part repeats are adjacent, so the held items are all of them and no sample.
            self._count(self.distinct.held()[0], ~seed)
            self.distinct = None
        self.lengths.shrink(seed)

    def describe(self) -> dict[str, Any]:
        whole, weight = self, 1.0
        if self.distinct:
            held, weight = self.distinct.held()
            whole = copy.deepcopy(self)
            whole._count(held, seed=0)
        lengths = whole.lengths.describe()
        texts = max(lengths["values"], 1)
        if weight > 1:
            lengths["approximate"] = [name for name, value in lengths.items() if value and name != "approximate"]
        return {
            "vocabulary": self.step.vocabulary,
            "max_length": self.step.max_length,
            "total": round(whole.total * weight),
            "longest": whole.longest,
            "mean_length": whole.total / texts,
            "truncated_share": whole.truncated / texts,
            "unknown_share": whole.unknown / max(whole.total + whole.unknown * self.drops_unknown, 1),
            "lengths": Distribution(**lengths),
            "approximate": _TOKEN_ESTIMATES if weight > 1 else [],
        }

    def _count(self, token_counts: Indices, seed: int) -> None:
        lengths, unknown = unpack_token_counts(token_counts)
        self.lengths.add(lengths, seed)
        self.total += int(lengths.sum())
        self.unknown += int(unknown.sum())
        self.longest = max(self.longest, int(lengths.max(initial=0)))
        self.truncated += count_truncated(token_counts)


class StatisticsCollector:
    """One worker's summaries. `repeats` comes from the plan, and says how each hidden column may be repeated."""

    def __init__(self, spec: Spec, repeats: Mapping[str, Repeats]) -> None:
        self._spec, self._repeats = spec, repeats
        self._tokenized = {step.options.to: step.options for step in spec.steps if isinstance(step.options, ToIds)}
        self._capacity = sketch_capacity(len(spec.all_features) * len(spec.split_names))
        self.summaries: dict[SummaryKey, Any] = {}

    def add(self, records: EncodedRecords) -> None:
        rows, split = records.rows, records.split
        self.open(split)
        seed = int(combine(len(rows), rows.position[:1], *(index[:1] for index in rows.child_indices))[0])
        self.summaries[split, "rows", ""].add(rows)
        if ROW_HASH in rows.hidden:
            self.summaries[split, "sample", ""].add(rows.hidden[ROW_HASH])
        for name, values in records.values.items():
            self.summaries[split, "features", name].add(values, len(rows), records.defaulted.get(name, 0), seed)
        for name in self._tokenized:
            self.summaries[split, "tokenized", name].add(rows, seed)

    def merge(self, summaries: Mapping[SummaryKey, Summary]) -> None:
        for key, summary in summaries.items():
            self.open(key[0])
            self.summaries[key].merge(summary)

    def open(self, split: int) -> None:
        """Create a split's summaries, unless they exist."""
        if (split, "rows", "") in self.summaries:
            return
        spec = self._spec
        self.summaries[split, "rows", ""] = _Rows(self._repeats[SOURCE_ROWS])
        self.summaries[split, "sample", ""] = RowSampler()
        for name, feature in spec.all_features.items():
            self.summaries[split, "features", name] = FeatureSummary(
                feature, name not in spec.features, self._capacity, may_hold_labels(spec, name)
            )
        for name, step in self._tokenized.items():
            drops, repeats = (
                spec.vocabularies[step.vocabulary].unknown == "drop",
                self._repeats[token_counts_name(name)],
            )
            self.summaries[split, "tokenized", name] = _Tokenized(step, drops, self._capacity, repeats)


def sketch_capacity(summaries: int) -> int:
    """Return the size of each sketch, such that this many summaries stay within some tens of megabytes."""
    return min(max((1 << 19) >> summaries.bit_length(), 64), 4096)


def build_statistics(
    spec: Spec, repeats: Mapping[str, Repeats], described: Iterable[tuple[SummaryKey, dict[str, Any]]], *, thinned: bool
) -> Statistics:
    """Build the statistics from the descriptions of the merged summaries.

    Args:
        spec: The spec.
        repeats: As for `StatisticsCollector`.
        described: The result of each summary's `describe`. A split without records has none.
        thinned: Whether `thin_hidden_column` dropped values, so that the figures that use them may be too low.
    """
    found = dict(described)
    splits, samples = {}, row_samples(spec, found)
    training = samples[spec.split_names[spec.training_split]]
    for split, name in enumerate(spec.split_names):
        blank = StatisticsCollector(spec, repeats)
        blank.open(split)
        by_kind: dict[str, dict[str, Any]] = {"rows": {}, "sample": {}, "features": {}, "tokenized": {}}
        for key, summary in blank.summaries.items():
            by_kind[key[1]][key[2]] = found.get(key) or summary.describe()
        rows, tokenized = by_kind["rows"][""], {}
        if thinned and repeats[SOURCE_ROWS] is not Repeats.NEVER:
            rows = rows | {"approximate": ["source_rows"]}
        if split != spec.training_split and rows["records"]:
            is_exact = training.is_exact and samples[name].is_exact and not thinned
            rows = rows | {"overlap": overlap(samples[name], training)}
            rows["approximate"] = rows["approximate"] + ([] if is_exact else ["overlap"])
        for column, fields in by_kind["tokenized"].items():
            if thinned and repeats[token_counts_name(column)] is not Repeats.NEVER:
                fields = fields | {"approximate": _TOKEN_ESTIMATES}
            tokenized[column] = TokenStatistics(**fields)
        splits[name] = SplitStatistics(**rows, features=by_kind["features"], tokenized=tokenized)
    return Statistics(splits=splits)


def row_samples(spec: Spec, described: Mapping[SummaryKey, dict[str, Any]]) -> dict[str, RowSample]:
    """Return the row sample of each split, by name."""
    return {name: RowSample(**described.get((split, "sample", ""), {})) for split, name in enumerate(spec.split_names)}


def _flat(hidden_column: pa.Array) -> Indices:
    while is_list(hidden_column.type):
        hidden_column = hidden_column.flatten()
    return numbers_of(hidden_column.drop_null(), np.int64)
