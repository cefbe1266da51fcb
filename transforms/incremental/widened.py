"""Moved to `transforms.incremental.jobs`."""

from recordmill.transforms.incremental.jobs import files_to_read, widenings_of

__all__ = ["files_to_read", "widenings_of"]
