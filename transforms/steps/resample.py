"""The `resample` step, which drops or repeats rows so that the values of a column have given shares.

Each row has a random draw. All rows of a value are kept equally often, and those with the lowest draws once more. To
find that threshold, an analysis sums the weights in bins of draws. The bins narrow towards 0, so each holds at most a
thousandth of the weight below it, or a row or two.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.schemas import steps as models
from recordmill.schemas.errors import CheckError, Location, RecordmillError, SpecError, unknown
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps.resample import Temperature
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import STRING, Indices, Mask, canonical, number_array
from recordmill.transforms.kernels.hashing import combine, hash_values
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import convert, describe_type
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.fingerprints import fingerprints, uniform
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.shuffle.runs import KEY, concat
from recordmill.transforms.steps.base.analysis import Observation, PartialTables, TableAnalysis
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import FittedStep, RowEffect, Step
from recordmill.transforms.steps.items import floats_of
from recordmill.transforms.steps.sql.steps import Derive

_WEIGHT = "_weight"
"""The column that holds the value of the `weight` expression."""
_MAX_REPEATS = 1_000_000

_SALT = 0x726573616D706C65
"""Keeps the draws independent of the other uses of the seed."""
_DROPPED_BITS = 42
"""A bin is a draw's float64 without these last bits, which leaves 1,024 bins between two powers of two."""
_EXACT = pa.decimal128(38, 12)
"""Weights are added in this type, since a sum of floats would depend on their order."""
_MAX_WEIGHT = 1e15


class Resample(FittedStep[models.Resample, pa.Table]):
    """Repeat or drop each row as its quota says. A row's repeats follow it, and other splits pass through unchanged."""

    effect = RowEffect.MORE
    analysis: "FindQuotas"

    @classmethod
    def from_spec(cls, options: models.Resample, at: Location, spec: Spec) -> list[Step]:
        """Return the step, after one that computes its `weight` if it has one."""
        step = cls(options, at, spec)
        return [step] if options.weight is None else [Derive(options.weight, (*at, "weight"), spec, _WEIGHT), step]

    def fit(self, spec: Spec) -> "FindQuotas":
        return FindQuotas(self.stage.name, self.options, self.at, spec)

    def bind(self, scope: Scope) -> None:
        scope.read(self.options.by, "by")
        if self.options.weight is not None:
            scope.read(_WEIGHT, "weight")
        scope.read_split()

    def apply(self, batch: Batch, fitted: pa.Table, context: StepContext) -> Iterator[Batch]:
        draws = self.analysis.draw(batch)
        rows = np.flatnonzero(draws.is_resampled)
        classes, copies, last_bins = (column.to_numpy() for column in fitted.columns)
        if not np.isin(draws.classes[rows], classes).all():
            raise RecordmillError(f"{self.stage.name} met a value that was not there when the rows were counted")
        found, counts = np.searchsorted(classes, draws.classes[rows]), np.ones(len(batch), np.int64)
        counts[rows] = copies[found] + (draws.bins[rows] <= last_bins[found])
        is_valid = context.reject_to_mask(batch, draws.row_errors)
        context.count(Count.FILTERED, (is_valid & (counts == 0)).sum())
        counts *= is_valid
        context.count(Count.ADDED, np.maximum(counts - 1, 0).sum())
        fan_out = FanOut(batch, counts, context.keep)
        for parents, order in fan_out.pieces():
            yield fan_out.children(parents, order)


@dataclass(frozen=True)
class _Draws:
    """What the step and its analysis both compute for the rows of a batch."""

    values: pa.Array
    classes: Indices
    """A hash of each row's split and value."""
    bins: Indices
    weights: NDArray[np.float64]
    is_resampled: Mask
    row_errors: list[RowError]


class FindQuotas(TableAnalysis):
    """Decide how often the rows of each class are kept.

    The artifact is a table sorted by `class`. A row is kept `copies` times, and once more up to the bin `last_bin`.
    """

    picks_rows = True
    activity = "Counting rows to resample"

    def __init__(self, name: str, options: models.Resample, at: Location, spec: Spec) -> None:
        super().__init__(name, f"quotas-{at[1]}")
        self._options, self._location = options, spec.origin.describe(at, "")
        self._seed, self._split_names = spec.seed, spec.split_names

    def draw(self, batch: Batch) -> _Draws:
        values = batch.column(self._options.by)
        if pa.types.is_nested(values.type):
            raise SpecError(f"`by` takes a column of single values, but this one holds {describe_type(values.type)}")
        is_resampled = np.isin(self._split_names, self._options.splits)[batch.split]
        draws = uniform(self._seed, combine(_SALT, batch.position, *batch.child_indices))
        weights, row_errors = np.ones(len(batch)), []
        if self._options.weight is not None:
            column = batch.column(_WEIGHT)
            if pa.types.is_nested(column.type):
                raise SpecError(f"`weight` must give a number, but gives {describe_type(column.type)}")
            weights = floats_of(convert(column, "float64")[0])
            bad = np.flatnonzero(is_resampled & ~((weights >= 0) & (weights <= _MAX_WEIGHT)))
            message = f"a weight is a number from 0 to {_MAX_WEIGHT:g}, but `{self._options.weight}` gives"
            row_errors = row_errors_at(bad, Reason.BAD_NUMBER, lambda row: f"{message} {column[row].as_py()}")
            is_resampled[bad] = False
        classes = combine(batch.split, hash_values(convert(values, "string")[0]))
        return _Draws(values, classes, draws.view(np.int64) >> _DROPPED_BITS, weights, is_resampled, row_errors)

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables | None:
        draws = self.draw(batch)
        rows = np.flatnonzero(draws.is_resampled)
        if not len(rows):
            return earlier
        table = {
            KEY: draws.classes[rows],
            "bin": draws.bins[rows],
            "split": batch.split[rows],
            "value": convert(draws.values.take(rows), "string")[0],
            "weight": pc.round(draws.weights[rows], 12).cast(_EXACT, safe=False),
        }
        return (earlier or PartialTables(_sum_weights)).add(_sum_weights(pa.table(table)))

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        return _sum_weights(concat([_sum_weights(table) for table in tables]))

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        quotas: list[tuple[int, int, int]] = []
        if tables := list(reduced):
            table = concat(tables).sort_by([(name, "ascending") for name in ("split", KEY, "bin")])
            for start, stop in pairwise(run_offsets(table["split"].to_numpy()).tolist()):
                quotas += self._quotas_of_split(table[start:stop])
        columns = np.array(sorted(quotas), np.int64).reshape(-1, 3).T
        return pa.table(dict(zip(("class", "copies", "last_bin"), map(number_array, columns), strict=True)))

    def _quotas_of_split(self, table: pa.Table) -> list[tuple[int, int, int]]:
        """Return the class, copies and last bin of each value in one split."""
        classes, bins = table[KEY].to_numpy(), table["bin"].to_numpy()
        weights, offsets = table["weight"].cast(pa.float64()).to_numpy(), run_offsets(classes)
        split = self._split_names[table["split"][0].as_py()]
        values = canonical(table["value"]).take(offsets[:-1])
        sizes = np.add.reduceat(weights, offsets[:-1])
        shares = self._shares(values, sizes, split)
        wanted = shares > 0
        if len(weightless := np.flatnonzero(wanted & (sizes == 0))):
            value = values[weightless[0]].as_py()
            raise CheckError(f"{self._location}: the rows of {value!r} weigh nothing in the split {split}")
        total = self._options.total or (sizes[wanted] / shares[wanted]).min()
        rates = np.divide(total * shares, sizes, out=np.zeros_like(sizes), where=wanted)
        if rates.max() > _MAX_REPEATS:
            value = values[int(rates.argmax())].as_py()
            raise CheckError(f"{self._location}: each row of {value!r} would be repeated over {_MAX_REPEATS:,} times")
        quotas = []
        for rate, (start, stop) in zip(rates.tolist(), pairwise(offsets.tolist()), strict=True):
            copies, totals = int(rate + 1e-9), np.cumsum(np.append(0, weights[start:stop]))
            taken = int(np.abs(totals - (rate - copies) * totals[-1]).argmin())
            quotas.append((int(classes[start]), copies, int(bins[start + taken - 1]) if taken else -1))
        return quotas

    def _shares(self, values: pa.Array, sizes: NDArray[np.float64], split: str) -> NDArray[np.float64]:
        shares = self._options.shares
        if isinstance(shares, dict):
            return np.array([shares[name] for name in self._listed_names(values, list(shares), split)])
        relative = np.ones(len(sizes))
        if isinstance(shares, Temperature) and sizes.any():
            relative = (sizes / sizes.max()) ** (1 / shares.temperature)
        return relative / relative.sum()

    def _listed_names(self, values: pa.Array, names: list[str], split: str) -> list[str]:
        """Return the name under `shares` of each value. A number also matches another spelling of it, as 1.0 does 1."""
        by_number = dict(zip(fingerprints(pa.array(names, STRING)).to_pylist(), names, strict=True))
        found = []
        for value, number in zip(values.to_pylist(), fingerprints(values).to_pylist(), strict=True):
            name = value if value in names else "null" if value is None else by_number.get(number)
            if name not in names or name in found:
                problem = unknown("value", "null" if value is None else value, names)
                raise CheckError(f"{self._location}: `shares` does not list all of {self._options.by!r}: {problem}")
            found.append(name)
        for name in names:
            if name not in found:
                raise CheckError(f"{self._location}: `shares` lists {name!r}, but no row in the split {split} has it")
        return found


def _sum_weights(table: pa.Table) -> pa.Table:
    summed = table.group_by([KEY, "bin", "split", "value"], use_threads=False).aggregate([("weight", "sum")])
    return summed.rename_columns({"weight_sum": "weight"})
