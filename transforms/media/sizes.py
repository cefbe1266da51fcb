"""Re-exports for modules that still import from here."""

from recordmill.transforms.media.unusable import check_resize

__all__ = ["check_resize"]
