"""The scripts in examples/training, which must learn from real data."""

import runpy

import pytest

from support.example_builds import EXAMPLES

keras = pytest.importorskip("keras")


def script(name):
    keras.utils.set_random_seed(0)
    return runpy.run_path(str(EXAMPLES / "training" / name))["train"]


def test_poem_sentiment(mill, data):
    poems = str(data / "sentiment" / "poem_train.tsv")
    spec = {
        "source": {"format": "tsv", "path": poems, "columns": ["id", "verse", "sentiment"]},
        "vocabularies": {"words": {"tokenizer": "words", "lowercase": True}, "labels": {}},
        "steps": [
            {"tokenize": {"from": "verse", "to": "tokens", "vocabulary": "words"}},
            {"lookup": {"from": "sentiment", "to": "label", "vocabulary": "labels"}},
        ],
        "features": {"tokens": {"type": "int64", "shape": [-1]}, "label": "int64"},
    }
    history, label = script("classify_text.py")(mill.build(spec).dataset, "with pale blue berries")
    assert history["loss"][-1] < 0.6 * history["loss"][0]
    assert label in {"-1", "0", "1", "2"}


def test_grocery_images(mill, data):
    spec = {
        "source": {"format": "files", "path": str(data / "images" / "grocery" / "*" / "*")},
        "vocabularies": {"classes": {}},
        "steps": [
            {"load": {"from": "path", "to": "image", "as": "image"}},
            {"lookup": {"from": "folder", "to": "label", "vocabulary": "classes"}},
        ],
        "features": {"image": "bytes", "label": "int64"},
        "splits": {"fractions": {"train": 0.75, "validation": 0.25}},
    }
    built = mill.build(spec)
    history = script("classify_images.py")(built.dataset, epochs=8)
    assert history["loss"][-1] < 0.6 * history["loss"][0]
    # Accuracy is a share of the real validation records, not of the padded batches.
    records = built.manifest["splits"]["validation"]["records"]
    correct = [accuracy * records for accuracy in history["val_accuracy"]]
    assert records % 8 and max(correct) > 0
    assert correct == pytest.approx([round(count) for count in correct], abs=1e-3)
