"""Any picture as an upright JPEG with three channels."""

import io
import re
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from recordmill.schemas.load import Resize
from recordmill.schemas.reasons import Reason
from recordmill.transforms.media.remarks import Remark
from recordmill.transforms.media.sizes import check_pixels, resized
from recordmill.transforms.media.unusable import Unusable, check_size

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, some of which it hands to other programs."""
_QUALITY = 95
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""The end of a JPEG, or the start of a segment that states its length."""
_METADATA, _START_OF_SCAN = b"\xff\xe1", b"\xff\xda"
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` decides.


def to_jpeg(
    content: bytes, resize: Resize | None, limit: int, remarks: set[Remark] | None = None, *, turn: bool = True
) -> bytes:
    """Return a picture as a JPEG, and add to `remarks` what became of it. One that needs no change is only checked."""
    remarks = set() if remarks is None else remarks
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_size(3 * image.width * image.height, limit, f"has {image.width} x {image.height} pixels, which take")
            if _is_deep(image):
                remarks.add(Remark.REDUCED)
            undo = _UNDO_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            if turned := turn and undo is not None:
                remarks.add(Remark.TURNED)
            keeps_size = resized(image.height, image.width, resize) == (image.height, image.width)
            if image.format in ("JPEG", "MPO") and image.mode == "RGB" and keeps_size and not turned:
                image.draft("RGB", (1, 1))  # The smallest scale still reads every byte.
                image.load()
                _check_markers(content)
                return content if undo is None else _without_metadata(content)
            picture = _rgb(ImageOps.exif_transpose(image) if turn else image, image)
            if image.format == "TIFF" and undo is not None and not turn:
                picture = picture.transpose(undo)  # Pillow turns a TIFF as it loads it.
            return _encoded(picture, resize, limit)
    except (Unusable, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unusable(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise Unusable(f"is not a usable image: {error}") from None


def size_of(jpeg: bytes) -> tuple[int, int]:
    """Return the height and width of a result of `to_jpeg`."""
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        return image.height, image.width


def _encoded(picture: Image.Image, resize: Resize | None, limit: int) -> bytes:
    height, width = resized(picture.height, picture.width, resize)
    check_pixels(height, width, limit)
    if resize:
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    picture.info.clear()
    picture.save(output := io.BytesIO(), "JPEG", quality=_QUALITY, subsampling=0)
    return output.getvalue()


def _without_metadata(jpeg: bytes) -> bytes:
    """Return a JPEG without its EXIF and XMP segments, so that no decoder turns it. The pixels stay as they are."""
    kept, start, at = [], 0, 2
    while (marker := _MARKER.search(jpeg, at)) and marker[0] != _START_OF_SCAN:
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        if marker[0] == _METADATA:
            kept.append(jpeg[start : marker.start()])
            start = at
    return b"".join([*kept, jpeg[start:]])


def _check_markers(jpeg: bytes) -> None:
    """Pillow is content once it has all the pixels, but TensorFlow reads on to the end-of-image marker."""
    at = 2
    while marker := _MARKER.search(jpeg, at):
        if marker[0] == b"\xff\xd9":
            return
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    raise Unusable("is a JPEG that is damaged or cut short")


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Return whether a file that is not yet loaded has samples of more than 8 bits, which only grey's mode shows."""
    if image.mode.startswith(("I", "F")):
        return True
    return any(re.search(r"(RGB|RGBA|RGBX|LA|CMYK);16[BLN]", str(tile.args)) for tile in image.tile)


def _grey(image: Image.Image, opened: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits, where Pillow would clip it. Floats run from 0 to 1, and integers over 16 bits."""
    tags = getattr(opened, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    samples = np.asarray(image)
    least, most = samples.min(), samples.max()
    advice = "scale them first, or keep the file with `as: bytes`"
    if not (least >= 0 and most <= white):
        found = "that are not numbers" if np.isnan(most) else f"from {least:g} to {most:g}"
        raise Unusable(f"has samples {found}, but black is 0 and white is {white}; {advice}", Reason.OUT_OF_RANGE)
    if white == 65535 and 0 < most <= 255:
        raise Unusable(f"has samples only up to {most} of {white}, which would be black; {advice}", Reason.OUT_OF_RANGE)
    levels = (samples.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - levels if zero_is_white else levels)


def _rgb(image: Image.Image, opened: Image.Image) -> Image.Image:
    """Return an image in RGB. `opened` is the same image as its file describes it."""
    if image.mode.startswith(("I", "F")):
        image = _grey(image, opened)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
