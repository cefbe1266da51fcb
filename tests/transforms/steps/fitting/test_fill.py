"""The `fill` step, against NumPy."""

import statistics

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from support.fitting import FINITE, fitted, flat
from support.specs import csv_source


@pytest.mark.parametrize(
    ("how", "value"),
    [("mean", FINITE.mean()), ("median", np.median(FINITE)), ("commonest", min(statistics.multimode(FINITE)))],
)
def test_fill(mill, how, value):
    assert flat(fitted(mill, "fill", **{"with": how})) == pytest.approx([-5, 1, 100, value, value], rel=1e-14)


def test_fill_with_the_commonest_text_takes_the_least_of_a_tie(mill):
    found = fitted(mill, "fill", {"type": "string"}, [*"bbaac", None], ["z", None], **{"with": "commonest"})
    assert flat(found) == [b"z", b"a"]


def test_fill_takes_empty_text_for_missing(mill):
    source = csv_source(mill, "n,city", enumerate(["Oslo", "", "", "", "Oslo", "Rome"]))
    steps = [{"fill": {"from": "city", "with": "commonest"}}]
    built = mill.build({"source": source, "steps": steps, "features": {"city": "string"}})
    assert (built.column("city"), built.manifest["warnings"]) == ([[b"Oslo"]] * 5 + [[b"Rome"]], [])
    assert open_dataset(built.dataset).transform([{"city": ""}, {"city": None}]) == [{"city": "Oslo"}] * 2
