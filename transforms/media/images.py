"""Any picture as an upright JPEG with three channels."""

import io
import re
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

from recordmill.transforms.media.unusable import Unusable, check_size

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, some of which it hands to other programs."""
_QUALITY = 95
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""The end of a JPEG, or the start of a segment that states its length."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` decides.


def to_jpeg(content: bytes, resize: tuple[int, int] | None, limit: int) -> bytes:
    """`resize` is (height, width). A JPEG that needs no change is checked and returned as it is."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_size(3 * image.width * image.height, limit, f"has {image.width} x {image.height} pixels, which take")
            size = (resize[1], resize[0]) if resize else image.size
            turned = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
            if image.format in ("JPEG", "MPO") and image.mode == "RGB" and not turned and size == image.size:
                image.draft("RGB", (1, 1))  # The smallest scale still reads every byte.
                image.load()
                _check_markers(content)
                return content
            picture = _rgb(ImageOps.exif_transpose(image))
            if resize:
                picture = picture.resize(size, Image.Resampling.BICUBIC)
            picture.info.clear()
            picture.save(output := io.BytesIO(), "JPEG", quality=_QUALITY, subsampling=0)
            return output.getvalue()
    except (Unusable, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unusable(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise Unusable(f"is not a usable image: {error}") from None


def _check_markers(jpeg: bytes) -> None:
    """Pillow is content once it has all the pixels, but TensorFlow reads on to the end-of-image marker."""
    at = 2
    while marker := _MARKER.search(jpeg, at):
        if marker[0] == b"\xff\xd9":
            return
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    raise Unusable("is a JPEG that is damaged or cut short")


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep grey to 255, not scale it. Floats run from 0 to 1.
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
