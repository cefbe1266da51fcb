"""`WriteDataset` ends a user's own pipeline, and takes its rows as the source."""
