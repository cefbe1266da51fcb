"""A held-out label that training spells differently is refused. One that training lacks gives a warning."""

import pytest
import yaml

from recordmill.schemas import CheckError

FILES = {"format": "csv", "path": {"train": "train.csv", "test": "test.csv"}}


def warnings_for(mill, column, train, test, *, tokenizer=None, stored=None, tokens=None, steps=(), **more):
    for split, values in (("train", train), ("test", test)):
        mill.write(f"{split}.csv", "".join(f"{value}\n" for value in [column, *values]))
    step = {"tokenize" if tokenizer else "lookup": {"from": column, "to": "y", "vocabulary": "v"}}
    spec = {
        "vocabularies": {"v": {"tokenizer": tokenizer, "tokens": tokens, **more}},
        "steps": [*steps, step],
        "features": {"y": {"type": "int64", "shape": [-1] if tokenizer else []}},
    }
    return mill.build({"source": FILES, **({"features": {column: stored}} if stored else spec)}).manifest["warnings"]


@pytest.mark.parametrize(
    ("column", "train", "test", "options", "named"),
    [
        ("species", ["cat", "dog"] * 20, ["cat", "fox"], {}, ": 'fox' in test"),
        ("class_id", range(1000, 2000), range(1007, 2007), {}, "'2004' and 2 more in test"),
        ("label", [0, 1], [1, 2], {"stored": "int64"}, ": 2 in test"),
        ("label", ["yes", "no"], ["maybe"], {"stored": "string"}, ": 'maybe' in test"),
        ("label", ["a", "A"], ["a."], {"tokens": ["a", "A", "a."]}, ": 'a.' in test"),
        ("label", [".", "NN"], ["..", "''"], {}, "'..' in test"),
    ],
)
def test_labels_that_train_lacks(mill, column, train, test, options, named):
    [warning] = warnings_for(mill, column, train, test, **options)
    assert "labels that occur only outside train" in warning
    assert warning.endswith(named)


@pytest.mark.parametrize(
    ("column", "train", "test", "options"),
    [
        ("label", ["a", "b", "c"], ["a"], {}),
        ("label", ["a cat"], ["a dog"], {"tokenizer": "words"}),
        ("userId", ["u1", "u2"] * 50, ["u3"], {}),
        ("user", ["Bob"], ["bob"], {}),
        ("author", ["ann", "bob", "cy"], ["dee"], {}),
        ("label", range(200), [500], {"stored": "int64"}),
    ],
)
def test_new_words_and_users_are_expected(mill, column, train, test, options):
    assert warnings_for(mill, column, train, test, **options) == []


def test_the_key_of_the_splits_is_no_label(mill):
    mill.write("in.csv", "patient\n" + "".join(f"p{row % 30}\n" for row in range(900)))
    built = mill.build(
        {
            "source": {"format": "csv", "path": "in.csv"},
            "splits": {"fractions": {"train": 0.5, "test": 0.5}, "key": ["patient"]},
            "vocabularies": {"v": {}},
            "steps": [{"lookup": {"from": "patient", "to": "y", "vocabulary": "v"}}],
            "features": {"y": "int64"},
        }
    )
    assert (bool(built.payloads("test")), built.manifest["warnings"]) == (True, [])


@pytest.mark.parametrize(
    ("column", "train", "test", "options", "named"),
    [
        ("label", ["<=50K", ">50K"], ["<=50K.", ">50K."], {}, "'<=50K.' for '<=50K', '>50K.' for '>50K'"),
        ("income", ["<=50K", ">50K"], ["<=50K.", ">50K"], {}, ": '<=50K.' for '<=50K'. Nothing"),
        ("income", ["<=50K", ">50K"], [">50K.", "other"], {"reserved": ["<unk>"]}, ": '>50K.' for '>50K'. Nothing"),
        ("label", ["Straße"], ["STRASSE"], {"unknown": {"buckets": 2}}, ": 'STRASSE' for 'Straße'. Nothing"),
        ("label", ["a", "a", "rare"], ["A"], {"reserved": ["<unk>"], "min_count": 2}, ": 'A' for 'a'. Nothing"),
        ("city", ["New York"], ["'newyork'"], {}, "for 'New York'"),
        ("label", ["yes", "no"], ["Yes"], {"stored": "string"}, "'Yes' for 'yes'"),
    ],
)
def test_another_spelling_is_refused(mill, column, train, test, options, named):
    with pytest.raises(CheckError, match="tokens") as error:
        warnings_for(mill, column, train, test, **options)
    assert named in str(error.value)
    assert not list(mill.folder.glob("*/CURRENT"))


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [("label", ["a", "a", "A"], ["A"]), ("city", ["a", "a", "rare"], ["A"]), ("user", ["a", "a"], ["A"])],
)
def test_an_unknown_value_that_train_has_too_or_that_is_no_label_passes(mill, column, train, test):
    assert not any("'A'" in each for each in warnings_for(mill, column, train, test, reserved=["<unk>"], min_count=2))


@pytest.mark.parametrize("options", [{}, {"reserved": ["<unk>"]}])
def test_the_suggested_step_fixes_the_spelling(mill, options):
    data = "income group", ["<=50K", ">50K"], ["<=50k.", "'>50K'"]
    with pytest.raises(CheckError) as error:
        warnings_for(mill, *data, **options)
    steps = yaml.safe_load("\n".join(line for line in str(error.value).splitlines() if line.startswith("  ")))
    assert warnings_for(mill, *data, steps=steps, **options) == []
