"""The analysis that fits numbers. Each worker keeps a summary for each position, and the shuffle merges them."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, number_array
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.safe_pickle import dump_summary, load_summary
from recordmill.transforms.shuffle.runs import KEY
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.fitting.fit import Fit, FittedColumn, PositionFit
from recordmill.transforms.steps.fitting.moments import Moments
from recordmill.transforms.steps.fitting.ranks import Ranks
from recordmill.transforms.steps.items import Items, floats_of

_MAX_POSITIONS = 16_384
_LARGE_BYTES = 16 << 20
_SALT = 0x666974
"""Keeps the samples independent of the other uses of the seed."""


class Summaries(dict[int, Any]):
    """A worker's partial result: the `Moments` or `Ranks` of each position."""

    def __init__(self, first_key: int) -> None:
        self._first_key = first_key

    @property
    def is_large(self) -> bool:
        return sum(summary.nbytes for summary in self.values()) > _LARGE_BYTES + len(self) * (4 << 10)

    def table(self) -> pa.Table:
        positions = np.array(list(self), np.int64)
        summaries = pa.array([dump_summary(summary) for summary in self.values()], BINARY)
        return pa.table({KEY: positions + self._first_key, "position": positions, "summary": summaries})


class FitNumbers(Fit):
    """Summarize a column's finite numbers in a `kind` of summary, which `result` turns into the fitted values."""

    def __init__(
        self, step: FittedColumn, spec: Spec, kind: type[Moments | Ranks], result: Callable[[Any], dict[str, Any]]
    ) -> None:
        super().__init__(step, spec)
        self._kind, self._result = kind, result
        # Each analysis has its own shuffle keys, which spreads the fits of many columns over the workers.
        self._first_key = zlib.crc32(self.name.encode()) * _MAX_POSITIONS

    def partial(self, batch: Batch, observation: Observation, earlier: Summaries | None) -> Summaries:
        summaries = Summaries(self._first_key) if earlier is None else earlier
        items = self.read_items(batch)
        numbers = floats_of(items.values) + 0.0  # This turns -0.0 into 0.0.
        draws = None
        if self._kind.needs_draws:
            draws = items.hashes(combine(self.seed ^ _SALT, batch.position, *batch.child_indices))
        for position, chosen in self._by_position(items, np.flatnonzero(np.isfinite(numbers))):
            if position not in summaries:
                summaries[position] = self._kind()
            summaries[position].add(number_array(numbers[chosen]), None if draws is None else draws[chosen])
        return summaries

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        merged: dict[int, Any] = {}
        for table in tables:
            for position, content in zip(table["position"].to_pylist(), table["summary"], strict=True):
                merged.setdefault(position, self._kind()).merge(load_summary(content.as_py()))
        fits = [
            PositionFit(position, summary.count, self._result(summary), getattr(summary, "is_exact", True))
            for position, summary in merged.items()
        ]
        return pa.table({"json": pa.array([json.dumps(asdict(each)) for each in fits], STRING)})

    def read_fits(self, reduced: Iterable[pa.Table]) -> list[PositionFit]:
        return [PositionFit(**json.loads(text)) for table in reduced for text in table["json"].to_pylist()]

    def _by_position(self, items: Items, usable: Indices) -> Iterator[tuple[int, Indices]]:
        if not len(usable):
            return
        if not self.elementwise:
            yield 0, usable
            return
        positions = checked_positions(items)[usable]
        order = np.argsort(positions.astype(np.int16), kind="stable")
        offsets = run_offsets(positions[order])
        for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
            yield int(positions[order[start]]), usable[order[start:stop]]


def checked_positions(items: Items) -> Indices:
    """Return each item's index in its list, and refuse lists that are too long for `elementwise`."""
    positions = items.positions()
    if positions.max(initial=0) >= _MAX_POSITIONS:
        raise SpecError(f"`elementwise` takes lists of up to {_MAX_POSITIONS:,} items, but one has more")
    return positions
