"""Mergeable summaries of the records, and the files that they become."""
