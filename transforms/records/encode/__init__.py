"""Encode Arrow batches as framed records, without TensorFlow."""
