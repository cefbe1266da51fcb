"""TFRecord files are decoded into Arrow arrays here, without TensorFlow."""
