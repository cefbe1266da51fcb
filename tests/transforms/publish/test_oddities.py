"""Suspicious records are published with a warning, and innocent ones without."""

import json

import pytest

FILES = {"format": "csv", "path": {"train": "train.csv", "test": "test.csv"}}


def test_values_that_are_not_finite_are_named_everywhere(mill):
    mill.write("clicks.csv", "label,I2,gap\n0,3,1\n1,-1,\n0,-2,inf\n")
    spec = {
        "source": {"format": "csv", "path": "clicks.csv", "types": {"I2": "int64"}},
        "steps": [{"derive": {"x": "ln(I2 + 1)"}}],
        "vocabularies": {"w": {"tokenizer": "words", "tokens": ["<pad>", "<unk>", "a"]}},
        "features": {"label": "int64", "x": "float32", "gap": {"type": "float32", "default": "nan"}},
    }
    done = mill.run("build", mill.spec(spec), "--output", "out", "--json")
    result = json.loads(done.stdout)
    x, gap = result["warnings"]
    assert "x holds NaN or an infinity (1 NaN, 1 -infinity of 3 values)" in x
    assert "gap holds NaN or an infinity (1 +infinity of 3 values)" in gap
    assert (result["records"], done.stderr.count(f"warning: {x}")) == (3, 1)
    assert "x holds NaN" in (mill.folder / result["path"] / "report.html").read_text()
    summary = mill.run("build", "spec.yaml", "--output", "out", "--force").stdout
    assert "vocabulary w: 3 tokens (special ids: pad 0, unknown 1)" in summary


def warnings_for(mill, column, train, test, *, tokenizer=None, stored=None):
    for split, values in (("train", train), ("test", test)):
        mill.write(f"{split}.csv", "".join(f"{value}\n" for value in [column, *values]))
    step = {"tokenize" if tokenizer else "lookup": {"from": column, "to": "y", "vocabulary": "v"}}
    spec = {
        "vocabularies": {"v": {"tokenizer": tokenizer}},
        "steps": [step],
        "features": {"y": {"type": "int64", "shape": [-1] if tokenizer else []}},
    }
    return mill.build({"source": FILES, **({"features": {column: stored}} if stored else spec)}).manifest["warnings"]


@pytest.mark.parametrize(
    ("column", "train", "test", "options", "named"),
    [
        ("label", ["<=50K", ">50K"], ["<=50K.", ">50K."], {}, "'<=50K.', '>50K.' in test"),
        ("income", ["<=50K", ">50K"], ["<=50K.", ">50K"], {}, ": '<=50K.' in test"),
        ("species", ["cat", "dog"] * 20, ["cat", "fox"], {}, ": 'fox' in test"),
        ("class_id", range(1000, 2000), range(1007, 2007), {}, "'2004' and 2 more in test"),
        ("label", [0, 1], [1, 2], {"stored": "int64"}, ": 2 in test"),
        ("label", ["yes", "no"], ["Yes"], {"stored": "string"}, ": 'Yes' in test"),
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
