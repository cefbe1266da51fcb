"""TFRecord files back into Arrow columns, by compiled kernels and without TensorFlow."""
