"""The `fill`, `scale` and `bucketize` steps, which are fitted on the training split."""
