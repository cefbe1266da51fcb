"""Serving gives a `python` step the columns that it had in the build, as far as the caller's rows supply them."""

from recordmill.loaders import open_dataset
from support.specs import csv_source, jsonl_source, python_step


def test_the_key_of_a_joined_source_is_not_needed(mill):
    cities = csv_source(mill, "id,city", [("a", "Oslo")], name="cities.csv")
    steps = [
        {"join": {"source": cities, "key": {"user": "id"}}},
        python_step(mill, "return batch.append_column('up', pc.utf8_upper(batch['city']))"),
    ]
    built = mill.build({"source": jsonl_source(mill, [{"user": "a"}]), "steps": steps, "features": {"up": "string"}})
    assert open_dataset(built.dataset).transform({"city": "Rome"}, trusted=True) == {"up": "ROME"}


def test_a_column_that_the_spec_spells_in_two_ways_has_both_names(mill):
    spec = {
        "source": csv_source(mill, "kind", [["a"]]),
        "steps": [{"derive": {"twice": "kind || kind"}}, python_step(mill, "return batch")],
        "features": {"kind": "string", "KIND": "string", "twice": "string"},
    }
    dataset = open_dataset(mill.build(spec).dataset)
    for name in ("kind", "Kind"):
        assert dataset.transform({name: "b"}, trusted=True) == {"kind": "b", "KIND": "b", "twice": "bb"}
