"""A label feature's `default` is not a label."""

from support.specs import csv_source


def test_a_default_outside_train_is_not_an_unknown_label(mill):
    source = csv_source(mill, "label,part", [(0, "train"), (1, "train"), ("", "test")])
    spec = {"source": source, "features": {"label": {"type": "int64", "default": -1}}}
    assert mill.build(spec | {"splits": {"column": "part", "names": ["train", "test"]}}).manifest["warnings"] == []
