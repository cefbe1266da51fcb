"""Moved to `transforms.dataset.watching`."""

from recordmill.transforms.dataset.watching import without_outputs

__all__ = ["without_outputs"]
