"""Mergeable summaries of the records, from which a dataset's statistics are computed."""
