"""The size to which `resize` scales an image is worked out and checked here."""

from recordmill.schemas.load import Resize, Side
from recordmill.transforms.media.unusable import Unusable, check_size

_LONGEST_SIDE = 65500
"""JPEG's encoder takes no more pixels than this in either direction."""


def resized(height: int, width: int, resize: Resize | None) -> tuple[int, int]:
    """Return the new height and width. A side that follows from the aspect ratio is rounded, halves up."""
    if not isinstance(resize, Side):
        return resize or (height, width)
    new, old = (resize.shorter, min(height, width)) if resize.shorter else (resize.longer or 1, max(height, width))
    return max((2 * height * new + old) // (2 * old), 1), max((2 * width * new + old) // (2 * old), 1)


def check_pixels(height: int, width: int, limit: int) -> None:
    """Raise `Unusable` unless an image of this size can be made and stored."""
    what = f"would have {width} x {height} pixels"
    if max(height, width) > _LONGEST_SIDE:
        raise Unusable(f"{what}, but an image may have at most {_LONGEST_SIDE} on a side")
    check_size(3 * height * width, limit, f"{what}, which take")


def check_resize(resize: Resize, limit: int) -> None:
    """Raise `Unusable` if not even the smallest result of a `resize` could be stored."""
    if isinstance(resize, Side):
        check_pixels(resize.shorter or 1, resize.shorter or resize.longer or 1, limit)
    else:
        check_pixels(*resize, limit)
