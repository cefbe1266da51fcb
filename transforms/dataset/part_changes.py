"""Moved to `transforms.dataset.differences`."""

from recordmill.transforms.dataset.differences import describe_parts

__all__ = ["describe_parts"]
