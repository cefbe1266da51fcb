"""Input files to batches."""
