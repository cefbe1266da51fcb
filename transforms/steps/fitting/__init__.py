"""The `fill`, `scale` and `bucketize` steps are fitted on the training split."""
