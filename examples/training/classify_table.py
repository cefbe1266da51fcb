"""Train a small classifier on the census example, and score a raw request with the dataset's own recipe.

python examples/training/classify_table.py DATASET
"""

import argparse

import keras
import numpy as np

from recordmill.loaders import Dataset, open_dataset

NUMBERS = ["age_z", "capital_gain_z", "hours_z"]
REQUEST = {
    "age": 52,
    "employer": None,
    "education": "doctorate",
    "occupation": "research",
    "capital_gain": 0,
    "hours": 45,
}


def train(dataset: Dataset, epochs: int = 40) -> keras.Model:
    sizes = {"age_group": 4, "occupation": 32}
    sizes |= {name: dataset.manifest.vocabularies[name].size for name in ("employer", "education")}
    inputs = {name: keras.Input((), name=name) for name in NUMBERS}
    inputs |= {name: keras.Input((), dtype="int64", name=name) for name in sizes}
    parts = [keras.layers.Reshape((1,))(inputs[name]) for name in NUMBERS]
    parts += [keras.layers.Embedding(size, 2)(inputs[name]) for name, size in sizes.items()]
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.Concatenate()(parts)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    model.fit(dataset.tf_dataset("train", 32, label="income", shuffle=True), epochs=epochs, shuffle=False, verbose=0)
    return model


def serve(dataset: Dataset, model: keras.Model, request: dict[str, object]) -> float:
    features = dataset.transform(request, without=["income"])
    return float(model({name: np.array([value]) for name, value in features.items()})[0, 0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    census = open_dataset(parser.parse_args().dataset)
    trained = train(census)
    print("test accuracy:", trained.evaluate(census.tf_dataset("test", 32, label="income"), verbose=0)[1])
    print("chance of a high income:", serve(census, trained, REQUEST))
