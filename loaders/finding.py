"""Moved to `transforms.dataset.versions`."""

from recordmill.transforms.dataset.versions import find_version

__all__ = ["find_version"]
