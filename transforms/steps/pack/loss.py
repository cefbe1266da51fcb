"""Rows that have a loss column are packed so that every sequence has something to learn from."""

from collections.abc import Mapping

import numpy as np

from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.kernels.arrays import Indices, Mask, items_of, sums_of
from recordmill.transforms.steps.base.column import ColumnInfo
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.pack.pieces import Pieces

_UNTRAINED = {"mask": 0, "labels": NO_LABEL}


def untrained_values(columns: Mapping[str, ColumnInfo]) -> dict[str, int]:
    """Return for each loss mask and each column of labels what it holds where a token is not trained."""
    forms = {name: info.loss.form for name, info in columns.items() if info.loss}
    return {name: _UNTRAINED[form] for name, form in forms.items() if form in _UNTRAINED}


def in_trained_sequences(pieces: Pieces, numbers: Indices, untrained: Mapping[str, int]) -> Mask:
    """Return the pieces whose sequence has a trained token. `numbers` are their sequences, in ascending order."""
    trained = np.zeros(len(numbers), np.bool_)
    for name, value in untrained.items():
        offsets, items = items_of(pieces.rows.columns[name])
        trained |= sums_of(items.to_numpy(zero_copy_only=False) != value, offsets) > 0
    bounds = run_offsets(numbers)
    return np.repeat(sums_of(trained, bounds) > 0, np.diff(bounds))
