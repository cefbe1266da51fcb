"""Small inputs and specs for the tests of the fitted steps."""

import math
import random

import numpy as np

from support.direct import convert
from support.specs import jsonl_source

EXACT = {"raw": "float64", "optional": True, "finite": False}
rng = random.Random(0)
TRAIN = [round(rng.lognormvariate(0, 1), 1) for _ in range(200)] + [None, math.nan, math.inf]
TEST = [-5.0, 1.0, 100.0, None, math.nan]
FINITE = np.array(TRAIN[:200])


def fitted(mill, step, feature=EXACT, train=TRAIN, test=TEST, **options):
    """Return what a step makes of the test split's column."""
    for name, values in (("train", train), ("test", test)):
        jsonl_source(mill, [{"n": n, "x": x} for n, x in enumerate(values)], f"{name}.jsonl")
    source = {"format": "jsonl", "path": {"test": "test.jsonl", "train": "train.jsonl"}}
    spec = {"source": source, "steps": [{step: {"from": "x", **options}}], "features": {"n": "int64", "x": feature}}
    found = [record.get("x") for record in convert(mill, spec).splits["test"]]
    return [values and (np.frombuffer(values[0]).tolist() if "raw" in feature else values) for values in found]


def flat(found):
    return [values and values[0] for values in found]
