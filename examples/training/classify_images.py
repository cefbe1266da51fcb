"""Train a small image classifier on every device of this machine, and evaluate each validation record exactly once.

    recordmill build examples/image_folder/spec.yaml --output output/images --input 'photos/*/*' \\
        --set 'splits={fractions: {train: 0.8, validation: 0.2}}'
    python examples/training/classify_images.py output/images
"""

import argparse

import keras
import tensorflow as tf

from recordmill.loaders import Images, open_dataset

SIZE = (32, 32)


def train(path: str, epochs: int = 10, batch_per_device: int = 8) -> dict[str, list[float]]:
    dataset = open_dataset(path)
    strategy = tf.distribute.MirroredStrategy()
    batch_size = batch_per_device * strategy.num_replicas_in_sync
    common = {"features": "image", "label": "label"}

    # Training: shuffled, repeated without end, and flipped at random.
    training = dataset.tf_dataset(
        "train", batch_size, shuffle=True, repeat=True, images=Images(size=SIZE, scale=True, flip=True), **common
    )
    # Validation: one pass. The last batch is filled with -1 so that every device gets a full share,
    # and those rows get the weight 0.
    validation = dataset.tf_dataset(
        "validation", batch_size, pad_final_batch=True, images=Images(size=SIZE, scale=True), **common
    ).map(lambda inputs, label: (inputs, tf.maximum(label, 0), tf.cast(label >= 0, tf.float32)))

    with strategy.scope():
        image = keras.Input((*SIZE, 3), name="image")
        hidden = keras.layers.Conv2D(16, 3, strides=2, activation="relu")(image)
        hidden = keras.layers.Flatten()(keras.layers.MaxPooling2D(3)(hidden))
        model = keras.Model({"image": image}, keras.layers.Dense(dataset.tokenizer("label").size)(hidden))
        model.compile(
            keras.optimizers.Adam(0.01),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            # Weighted metrics leave the padding out. Keras's own `val_loss` averages it in, as zeros.
            weighted_metrics=["accuracy", keras.metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)],
        )
    steps = -(-dataset.splits["train"] // batch_size)
    return model.fit(
        training, epochs=epochs, steps_per_epoch=steps, validation_data=validation, shuffle=False, verbose=2
    ).history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="with the features `image` and `label`, and the splits train and validation")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    train(arguments.dataset, arguments.epochs)
