"""The `python` step, which calls a user function on each batch."""
