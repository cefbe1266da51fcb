"""The end of a user's own pipeline: rows in memory as a source."""
