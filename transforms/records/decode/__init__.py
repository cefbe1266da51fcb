"""Decode TFRecord files to Arrow arrays, without TensorFlow."""
