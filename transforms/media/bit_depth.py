"""Scale images with more than 8 bits a sample down to 8 bits, over the range that `white` sets."""

import io
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from recordmill.schemas.reasons import Reason
from recordmill.schemas.steps.load import White
from recordmill.transforms.media.errors import UnusableFile

_16_BIT_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA|CMYK);16([BLN])")
"""Pillow's raw modes that keep only the high byte of each sample."""
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_JPEG2000_START = b"\xff\x4f\xff\x51"


def full_range(image: ImageFile.ImageFile, content: bytes) -> int | None:
    """Return the largest sample of an image's type, or None for 8 bits or fewer. Call it before loading the image."""
    max_sample = 255
    if image.mode == "F":
        return 1
    if image.format == "PPM" and image.tile[0].codec_name != "raw" and isinstance(args := image.tile[0].args, tuple):
        max_sample = args[-1]
    elif image.format == "JPEG2000":
        max_sample = 2 ** ((content[content.index(_JPEG2000_START) + 42] & 0x7F) + 1) - 1
    elif image.format == "AVIF" and (at := content.find(b"av1C\x81")) >= 0 and content[at + 6] & 0x40:
        max_sample = 4095 if content[at + 6] & 0x20 else 1023
    elif image.mode.startswith("I") or _match_16_bit_colour(image):
        max_sample = 4095 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    return max_sample if max_sample > 255 else None


def to_8_bits(content: bytes, max_sample: int, white: White | None) -> Image.Image:
    """Scale an image whose `full_range` is `max_sample`. A sample out of range raises `UnusableFile`, never clips."""
    if white is None:
        raise UnusableFile(
            f"has more than 8 bits a sample; add `white: {max_sample}` to the step, or the smaller value that is "
            "white in your data, or keep the file with `as: bytes`",
            Reason.OUT_OF_RANGE,
        )
    advice = "set `white` to the value that is white, or keep the file with `as: bytes`"
    brightest = max_sample if white == "full" else white
    image = Image.open(io.BytesIO(content))
    zero_is_white = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    samples = _read_samples(image, content, max_sample)
    if samples is None:
        if brightest != max_sample:
            raise UnusableFile(
                f"can be scaled only over its full range; set `white: {max_sample}`", Reason.OUT_OF_RANGE
            )
        return image
    colours = samples[..., :-1] if image.mode == "RGBA" else samples
    low, high = colours.min(), colours.max()
    if not (low >= 0 and high <= brightest):
        found = "that are not numbers" if np.isnan(high) else f"from {low:g} to {high:g}"
        raise UnusableFile(
            f"has samples {found}, but black is 0 and white is {brightest:g}; {advice}", Reason.OUT_OF_RANGE
        )
    if white == "full" and max_sample == 65535 and 0 < high <= 255:
        raise UnusableFile(
            f"has samples only up to {high} of {max_sample}, which would be black; {advice}", Reason.OUT_OF_RANGE
        )
    levels = (colours.astype(np.float32) * (255 / brightest)).round().astype(np.uint8)
    levels = 255 - levels if zero_is_white else levels
    if colours is not samples:
        levels = np.dstack([levels, samples[..., -1] >> 8]).astype(np.uint8)
    scaled = Image.frombytes(image.mode if levels.ndim == 3 else "L", image.size, levels.tobytes())
    scaled.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return scaled


def _match_16_bit_colour(image: ImageFile.ImageFile) -> re.Match[str] | None:
    return _16_BIT_COLOUR.search(str(image.tile[0].args)) if image.tile else None


def _read_samples(image: ImageFile.ImageFile, content: bytes, max_sample: int) -> NDArray[Any] | None:
    """Return the samples at their full depth, or None if Pillow can return only 8 bits of them."""
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image)
        if image.format == "JPEG2000":  # Pillow widens these two formats to 16 bits.
            return grey >> max(16 - max_sample.bit_length(), 0)
        return np.round(grey * (max_sample / 65535)).astype(np.uint16) if image.format == "PPM" else grey
    raw = _match_16_bit_colour(image)
    if raw is None or raw[1] == "LA":
        return None
    with Image.open(io.BytesIO(content), formats=[str(image.format)]) as low_bytes:
        swapped = f"{raw[1]};16{_OTHER_BYTE[raw[2]]}"  # In the other byte order, Pillow keeps the low bytes.
        low_bytes.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in low_bytes.tile
        ]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
