"""The steps of a spec, from batch to batch."""
