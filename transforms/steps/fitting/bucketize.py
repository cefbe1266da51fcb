"""The `bucketize` step."""

import functools
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import Indices, number_array, numbers_of, valid_of
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.fitting.fit import Fit, FittedColumn
from recordmill.transforms.steps.fitting.numbers import FitNumbers
from recordmill.transforms.steps.fitting.ranks import Ranks
from recordmill.transforms.steps.items import floats_of


class Bucketize(FittedColumn[models.Bucketize]):
    """Replace each number by its bucket: the count of boundaries at or below it. NaN becomes a missing value."""

    def fit(self, spec: Spec) -> Fit | None:
        if self.options.buckets is None:
            return None
        return FitNumbers(self, spec, Ranks, functools.partial(_boundaries, self.options.buckets))

    def change(self, values: pa.Array, fitted: dict[str, Any], list_indices: Indices | None) -> pa.Array:
        numbers, boundaries = numbers_of(values, np.float64), self.options.boundaries or fitted.get("boundaries", [])
        valid = valid_of(values) if self.options.only_null_is_missing else ~np.isnan(floats_of(values))
        if list_indices is None:
            return number_array(np.searchsorted(boundaries, numbers, side="right"), valid)
        buckets, order = np.zeros(len(numbers), np.int64), np.argsort(list_indices, kind="stable")
        for start, stop in pairwise(run_offsets(list_indices[order]).tolist()):
            chosen = order[start:stop]
            buckets[chosen] = np.searchsorted(boundaries[list_indices[chosen[0]]], numbers[chosen], side="right")
        return number_array(buckets, valid)


def _boundaries(buckets: int, ranks: Ranks) -> dict[str, Any]:
    return {"boundaries": ranks.boundaries(buckets)}
