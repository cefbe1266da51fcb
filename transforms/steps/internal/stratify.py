"""`splits.stratify`: an analysis assigns each key a split, so that every value of a column has the same fractions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.spec import Spec
from recordmill.schemas.splits import Splits
from recordmill.transforms.accounting.counts import Stage, StageKind
from recordmill.transforms.kernels.arrays import Indices, number_array
from recordmill.transforms.kernels.hashing import combine, hash_values
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fingerprints import key_fingerprints
from recordmill.transforms.shuffle.runs import KEY, concat, keys_of
from recordmill.transforms.steps.base.analysis import Observation, PartialTables, TableAnalysis
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import FittedStep
from recordmill.transforms.steps.internal.splits import AssignSplits, cumulative_fractions, drop_key_hashes

KEY_HASH = "_split_key"
"""The column that carries the key's hash to the step at which the stratum is known."""
_STRATUM, _POSITION = "stratum", "position "
_STAGE = Stage(StageKind.STEP, "splits stratify")


class HashSplitKey(AssignSplits):
    """Hash the key, at the point where the rows would get their splits without `stratify`."""

    def bind(self, scope: Scope) -> None:
        scope.write(KEY_HASH, Origin.COMPUTED, *self.read_key(scope))

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        hashes = number_array(self.key_hashes(batch, context))
        yield drop_key_hashes(batch).with_columns({KEY_HASH: hashes}).select(context.keep)


class Stratify(FittedStep[Splits, pa.Table]):
    """Assign each row the split that `StratifyKeys` chose for its key."""

    def __init__(self, options: Splits, column: str, spec: Spec) -> None:
        super().__init__(options, ("splits",), spec)
        self.stage, self._column = _STAGE, column

    def fit(self, spec: Spec) -> "StratifyKeys":
        return StratifyKeys(_STAGE.name, self.options, spec)

    def bind(self, scope: Scope) -> None:
        scope.read(KEY_HASH)
        scope.read(self._column, "stratify")
        scope.write_split()

    def apply(self, batch: Batch, fitted: pa.Table, context: StepContext) -> Iterator[Batch]:
        keys, hashes = keys_of(fitted), batch.column(KEY_HASH).to_numpy()
        found = np.searchsorted(keys, hashes).clip(max=max(len(keys) - 1, 0))
        if len(batch) and (not len(keys) or (keys[found] != hashes).any()):
            raise RecordmillError("`splits.stratify` met a key that was not there when the keys were counted")
        split = fitted["split"].to_numpy()[found].astype(np.int64)
        yield replace(batch, split=split).drop([KEY_HASH]).select(context.keep)


class StratifyKeys(TableAnalysis):
    """Choose a split for each key. The artifact is a table of the keys' hashes, sorted, and their `split`."""

    activity = "Dividing the keys"

    def __init__(self, name: str, options: Splits, spec: Spec) -> None:
        super().__init__(name, "strata")
        self._fractions, self._seed, self._decimal = cumulative_fractions(options), spec.seed, spec.decimal

    def partial(self, batch: Batch, observation: Observation, earlier: PartialTables | None) -> PartialTables:
        keys, values = (batch.column(use.text) for use in observation.columns)
        columns = {KEY: keys, _STRATUM: number_array(hash_values(key_fingerprints(values, self._decimal)))}
        columns |= {
            f"{_POSITION}{level}": number_array(index)
            for level, index in enumerate((batch.position, *batch.child_indices))
        }
        return (earlier or PartialTables(_first_of_each_key)).add(_first_of_each_key(pa.table(columns)))

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        return _first_of_each_key(concat([_first_of_each_key(table) for table in tables])).select([KEY, _STRATUM])

    def finish(self, reduced: Iterable[pa.Table]) -> pa.Table:
        no_rows = number_array(np.zeros(0, np.int64))
        table = concat([pa.table({KEY: no_rows, _STRATUM: no_rows}), *reduced])
        keys, strata = keys_of(table), table[_STRATUM].to_numpy()
        order = sort_order(strata, combine(self._seed, keys))
        offsets = run_offsets(strata[order])
        counts = self._counts(np.diff(offsets), strata[order[offsets[:-1]]])
        splits = np.repeat(np.tile(np.arange(len(self._fractions), dtype=np.int16), len(counts)), counts.ravel())
        by_key = np.argsort(keys[order])
        return pa.table({KEY: keys[order][by_key], "split": splits[by_key]})

    def _counts(self, sizes: Indices, strata: Indices) -> Indices:
        """Return how many keys of each stratum go to each split.

        Small strata all round the same way. Where that would miss the fractions, they take turns to round up.
        """
        exact = np.outer(sizes, self._fractions)
        ends = np.floor(exact + 0.5)
        if sizes.sum() >= 100 and np.abs((ends - exact).sum(axis=0)).max() > 0.05 * sizes.sum():
            turns = np.argsort(np.argsort(combine(self._seed, strata)))
            ends = np.floor(exact + (turns[:, None] + 0.5) / len(sizes))
        return np.diff(ends, prepend=0).astype(np.int64)


def _first_of_each_key(table: pa.Table) -> pa.Table:
    """Keep each key's earliest row, which decides its stratum."""
    keys = keys_of(table)
    order = sort_order(keys, *(table[name].to_numpy() for name in table.column_names if name.startswith(_POSITION)))
    return table.take(number_array(order[run_offsets(keys[order])[:-1]]))
