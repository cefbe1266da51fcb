"""The summaries that one worker keeps of its records, and the statistics that the merged ones give."""

from collections.abc import Iterable
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from recordmill.schemas.features import Feature
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Distribution, SplitStatistics, Statistics, TokenStatistics
from recordmill.schemas.steps import ToIds
from recordmill.transforms.encode.records import EncodedRecords
from recordmill.transforms.kernels.arrays import Indices, is_list, numbers_of
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.stats.numbers import NumberSummary
from recordmill.transforms.stats.sketches import DistinctKeys
from recordmill.transforms.stats.strings import StringSummary
from recordmill.transforms.steps.to_ids import LENGTHS, UNKNOWN
from recordmill.transforms.tfrecord.encoder import Values

Key = tuple[int, str, str]
"""A split's index, "rows", "features" or "tokenized", and a name."""


class Summary(Protocol):
    def merge(self, other: Self) -> None: ...
    def describe(self) -> dict[str, Any]: ...


class _Rows:
    """Records and distinct source rows. A source row's records are together, unless `scattered`."""

    def __init__(self, scattered: bool) -> None:
        self.records = self.source_rows = 0
        self.distinct = DistinctKeys(1 << 16) if scattered else None

    def add(self, position: Indices) -> None:
        self.records += len(position)
        self.source_rows += int(np.count_nonzero(np.diff(position))) + 1
        if self.distinct:
            self.distinct.add(position)

    def merge(self, other: "_Rows") -> None:
        self.records += other.records
        self.source_rows += other.source_rows
        if self.distinct and other.distinct:
            self.distinct.merge(other.distinct)

    def describe(self) -> dict[str, Any]:
        if not self.distinct:
            return {"records": self.records, "source_rows": self.source_rows}
        rows = min(self.distinct.estimate(), self.source_rows)
        return {
            "records": self.records,
            "source_rows": rows,
            "approximate": [] if self.distinct.exact else ["source_rows"],
        }


class _Feature:
    def __init__(self, feature: Feature, stepped: bool, capacity: int) -> None:
        self.count = self.missing = self.defaulted = 0
        self.dtype = None if feature.value_type in ("string", "bytes") else feature.value_type
        self.values: Any = NumberSummary(capacity) if self.dtype else StringSummary(capacity)
        self.lengths = NumberSummary(capacity) if stepped or feature.shape else None

    def add(self, values: Values, rows: int, defaulted: int, seed: int) -> None:
        count = rows if values.present is None else int(values.present.sum())
        self.count += count
        self.missing += rows - count
        self.defaulted += defaulted
        self.values.add(*((numbers_of(values.items, self.dtype), seed) if self.dtype else (values.items,)))
        offsets = values.cells if values.steps is None else values.steps
        if self.lengths and offsets is not None:
            self.lengths.add(np.diff(offsets) if values.present is None else np.diff(offsets)[values.present], seed)

    def merge(self, other: "_Feature") -> None:
        self.count += other.count
        self.missing += other.missing
        self.defaulted += other.defaulted
        self.values.merge(other.values)
        if self.lengths and other.lengths:
            self.lengths.merge(other.lengths)

    def describe(self) -> dict[str, Any]:
        lengths = self.lengths and Distribution(**self.lengths.describe())
        counts = {"count": self.count, "missing": self.missing, "defaulted": self.defaulted}
        return {**counts, **self.values.describe(), "lengths": lengths}


class _Tokenized:
    def __init__(self, step: ToIds, drops_unknown: bool, capacity: int) -> None:
        self.step, self.drops_unknown = step, drops_unknown
        self.lengths = NumberSummary(capacity)
        self.total = self.unknown = self.truncated = 0

    def add(self, lengths: Indices, unknown: Indices, seed: int) -> None:
        self.lengths.add(lengths, seed)
        self.total += int(lengths.sum())
        self.unknown += int(unknown.sum())
        if self.step.max_length is not None:
            self.truncated += int((lengths > self.step.max_length - self.step.start - self.step.end).sum())

    def merge(self, other: "_Tokenized") -> None:
        self.lengths.merge(other.lengths)
        self.total += other.total
        self.unknown += other.unknown
        self.truncated += other.truncated

    def describe(self) -> dict[str, Any]:
        lengths = Distribution(**self.lengths.describe())
        return {
            "vocabulary": self.step.vocabulary,
            "max_length": self.step.max_length,
            "total": self.total,
            "longest": lengths.max or 0,
            "mean_length": self.total / max(lengths.values, 1),
            "truncated_share": self.truncated / max(lengths.values, 1),
            "unknown_share": self.unknown / max(self.total + self.unknown * self.drops_unknown, 1),
            "lengths": lengths,
        }


class Collector:
    def __init__(self, spec: Spec, scattered: bool = False) -> None:
        self._spec, self._scattered = spec, scattered
        self._tokenized = {step.options.to: step.options for step in spec.steps if isinstance(step.options, ToIds)}
        # Sketches shrink for very wide specs, so that together they stay within some tens of megabytes.
        self._capacity = min(max((1 << 19) >> (len(spec.all_features) * len(spec.split_names)).bit_length(), 64), 4096)
        self.summaries: dict[Key, Any] = {}

    def add(self, records: EncodedRecords) -> None:
        rows, split = records.rows, records.split
        self.open(split)
        seed = int(combine(len(rows), rows.position[:1], *(index[:1] for index in rows.fan))[0])
        self.summaries[split, "rows", ""].add(rows.position)
        for name, values in records.values.items():
            self.summaries[split, "features", name].add(values, len(rows), records.defaulted.get(name, 0), seed)
        for name in self._tokenized:
            lengths, unknown = (_flat(rows.notes[note + name]) for note in (LENGTHS, UNKNOWN))
            self.summaries[split, "tokenized", name].add(lengths, unknown, seed)

    def open(self, split: int) -> None:
        """Start a split's summaries, unless it has them."""
        if (split, "rows", "") in self.summaries:
            return
        spec = self._spec
        self.summaries[split, "rows", ""] = _Rows(self._scattered)
        for name, feature in spec.all_features.items():
            self.summaries[split, "features", name] = _Feature(feature, name not in spec.features, self._capacity)
        for name, step in self._tokenized.items():
            drops = spec.vocabularies[step.vocabulary].unknown == "drop"
            self.summaries[split, "tokenized", name] = _Tokenized(step, drops, self._capacity)


def assemble(spec: Spec, described: Iterable[tuple[Key, dict[str, Any]]]) -> Statistics:
    """The statistics from what the merged summaries describe. A split without records has none of those."""
    found = dict(described)
    splits = {}
    for split, name in enumerate(spec.split_names):
        blank = Collector(spec)
        blank.open(split)
        parts: dict[str, dict[str, Any]] = {"rows": {}, "features": {}, "tokenized": {}}
        for key, summary in blank.summaries.items():
            parts[key[1]][key[2]] = found.get(key) or summary.describe()
        tokenized = {column: TokenStatistics(**fields) for column, fields in parts["tokenized"].items()}
        splits[name] = SplitStatistics(**parts["rows"][""], features=parts["features"], tokenized=tokenized)
    return Statistics(splits=splits)


def _flat(notes: pa.Array) -> Indices:
    while is_list(notes.type):
        notes = notes.flatten()
    return numbers_of(notes.drop_null(), np.int64)
