"""Sorting against NumPy and Python."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import BINARY, canonical
from recordmill.transforms.kernels.sorting import sort_keys, sort_order


@pytest.mark.parametrize("seed", range(12))
def test_sort_order_matches_lexsort(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([0, 1, 17, 300, 20_000]))
    kinds = [
        rng.integers(0, 3, rows),
        rng.integers(-(2**63), 2**63 - 1, rows, endpoint=True),
        rng.choice([-(2**63), 2**63 - 1, 0, -1], rows),
        2 ** rng.integers(0, 62, rows),
        rng.integers(0, 1000, rows),
    ]
    keys = [kinds[index] for index in rng.permutation(5)[: rng.integers(1, 4)]]
    assert sort_order(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@pytest.mark.parametrize(
    "values", [[2.5, None, -math.inf, 0.0, -1e-300, 7.0], ["b", None, "é", "", "Z"], [3, None, -9], [True, False, None]]
)
def test_sort_keys_put_nulls_last(values):
    order = sort_order(*sort_keys(canonical(pa.array(values))))
    assert [values[index] for index in order] == [*sorted(v for v in values if v is not None), None]


def test_text_sorts_by_its_bytes():
    rng = random.Random(8)
    texts = [b"x" * rng.choice([0, 7, 22]) + bytes(rng.choices(b"\0a\xff", k=rng.randrange(6))) for _ in range(3000)]
    order = sort_order(*sort_keys(pa.array(texts, BINARY)))
    assert order.tolist() == sorted(range(len(texts)), key=texts.__getitem__)
