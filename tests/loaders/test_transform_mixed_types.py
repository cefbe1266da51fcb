"""A row gets the same result from `transform`, whatever kinds of value the other rows hold."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import InputError
from support.builds import Mill
from support.specs import INTS, lookup


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("mixed"))
    mill.write("in.csv", "word;tags;x;day\nTrue;True|a;1,5;2024-03-01\na;a;2;2024-04-01\n7;7;3;2024-05-01\n")
    source = {"format": "csv", "path": "in.csv", "decimal": ",", "lists": {"tags": "|"}, "date_format": "%Y-%d-%m"}
    spec = {
        "source": source | {"types": {"day": "timestamp"}},
        "vocabularies": {"v": {"unknown": "token"}},
        "steps": [
            lookup("word", "word", "v"),
            lookup("tags", "tags", "v"),
            {"derive": {"day": "epoch(day)::BIGINT"}},
        ],
        "features": {"word": "int64", "tags": INTS, "x": {"type": "float32", "optional": True}, "day": "int64"},
    }
    return open_dataset(mill.build(spec).dataset)


def served(dataset, name, values):
    """Return the feature's values, or None if the rows are refused."""
    try:
        return [row[name] for row in dataset.transform([{name: value} for value in values], name)]
    except InputError:
        return None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("word", ["a", 7, True, np.True_, 1.5, b"a", None, float("nan"), pd.NA, 2**70, datetime.date(2024, 1, 1)]),
        ("tags", ["a|7", ["a"], [7], [True], ("a", 7), [1.5], [b"a"]]),
        ("x", ["1,5", 2.5, 3, None, pd.NA, True, np.float32(0.5), "no"]),
        ("day", ["2024-03-01", datetime.date(2024, 1, 3), datetime.datetime(2024, 1, 3, 12)]),
    ],
)
def test_a_row_does_not_depend_on_the_others(dataset, name, values):
    alone = [served(dataset, name, [value]) for value in values]
    assert sum(each is not None for each in alone) >= 3
    for first, second in itertools.permutations(range(len(values)), 2):
        expected = alone[first] and alone[second] and alone[first] + alone[second] + alone[first]
        given = [values[first], values[second], values[first]]
        assert served(dataset, name, given) == expected, given


@pytest.mark.parametrize("rows", [[{"word": "a"}, {"word": True}], [{"tags": ["a", True]}], [{"tags": ["a", 1.0]}]])
def test_mixing_does_not_pass_the_check_of_spelling(dataset, rows):
    with pytest.raises(InputError, match="its spelling matters"):
        dataset.transform(rows, list(rows[0]))


def test_a_reject_names_its_own_row(dataset):
    with pytest.raises(InputError, match=r"row 3: x: .*'no'"):
        dataset.transform([{"x": 1}, {"x": "2"}, {"x": "no"}], "x")
