"""Train a small text classifier, and label a new text with the tokenizers that the dataset was built with.

    python examples/training/classify_text.py DATASET "a text to label"

The dataset has the features `tokens`, from a `tokenize` step, and `label`, from a `lookup` step.
"""

import argparse

import keras
import numpy as np

from recordmill.loaders import open_dataset


def train(path: str, text: str, epochs: int = 5) -> tuple[dict[str, list[float]], str]:
    dataset = open_dataset(path)
    words, labels = dataset.tokenizer("tokens"), dataset.tokenizer("label")
    # Each batch is padded to its longest text with the id of <pad>, which is 0.
    training = dataset.tf_dataset("train", 32, features="tokens", label="label", shuffle=True)

    tokens = keras.Input((None,), dtype="int64", name="tokens")
    mean = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(words.size, 16)(tokens))
    model = keras.Model({"tokens": tokens}, keras.layers.Dense(labels.size)(mean))
    model.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(training, epochs=epochs, shuffle=False, verbose=2).history

    scores = model({"tokens": np.array([words.encode(text)])})
    return history, labels.decode(np.argmax(scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("text")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    print(train(arguments.dataset, arguments.text, arguments.epochs)[1])
