"""`splits.stratify`."""

from collections import Counter

import pytest

from support.direct import convert
from support.specs import HALVES, csv_source, lookup
from support.steps import labelled


@pytest.mark.parametrize("key", [None, "user"])
@pytest.mark.parametrize("column", ["label", "y"])
def test_stratify_divides_each_value_to_within_one_key(mill, key, column):
    fractions = {"train": 0.7, "validation": 0.2, "test": 0.1}
    spec = {
        "source": labelled(mill),
        "vocabularies": {"labels": {"unknown": "token"}},
        "steps": [{"derive": {"user": "n // 3"}}, lookup("label", "y", "labels")],
        "features": {"n": "int64", "label": "string"},
        "splits": {"fractions": fractions, "stratify": column, "key": key},
    }
    outcome = convert(mill, spec)
    for split, records in outcome.splits.items():
        firsts = Counter(r["label"][0] for r in records if not key or r["n"][0] % 3 == 0)
        everywhere = Counter(
            r["label"][0] for rs in outcome.splits.values() for r in rs if not key or r["n"][0] % 3 == 0
        )
        assert all(abs(firsts[label] - count * fractions[split]) <= 1 for label, count in everywhere.items())
    where = outcome.split_of("n")
    assert not key or all(where[n] == where[n - n % 3] for n in where)


def test_stratify_counts_the_rows_that_a_filter_leaves(mill):
    spec = {"source": labelled(mill), "steps": [{"filter": "n % 7 = 0"}], "features": {"label": "string"}}
    splits = convert(mill, spec | {"splits": {**HALVES, "stratify": "label"}}).splits
    train, test = (Counter(record["label"][0] for record in records) for records in splits.values())
    assert {train[label] - test[label] for label in train} <= {0, 1}


def test_stratify_keeps_the_fractions_when_every_value_is_rare(mill):
    source = csv_source(mill, "n,label", [(n, f"c{n}") for n in range(100)])
    splits = {"fractions": {"train": 0.8, "test": 0.2}, "stratify": "label"}
    built = mill.build({"source": source, "features": {"n": "int64"}, "splits": splits})
    assert (len(built.records()), len(built.records("test"))) == (80, 20)
