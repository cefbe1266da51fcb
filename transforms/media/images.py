"""Any picture as a JPEG or PNG with three channels."""

import io
import itertools
import re
import warnings
import zlib
from typing import Any

from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence

from recordmill.schemas.load import Load, Resize
from recordmill.transforms.media.depth import full_range, to_8_bits
from recordmill.transforms.media.sizes import check_pixels, resized
from recordmill.transforms.media.unusable import Unusable, check_size

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, some of which it hands to other programs."""
_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 3}}
_MP_ENTRIES, _TIFF_COPY_OR_MASK = 0xB002, 0b101
_REVERSIBLE_WAVELET = re.compile(rb"\xff\x52\0[\x0c-\x2d].{9}\x01", re.DOTALL)
"""The coding style segment of a lossless JPEG 2000."""
_RGB_CODED_AVIF = re.compile(rb"colrnclx.{4}\0\0", re.DOTALL)
"""The identity matrix, without which an AVIF cannot be lossless."""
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


def to_image(content: bytes, options: Load, limit: int) -> bytes:
    """Return a picture as a JPEG or PNG. One that needs no change is only checked.

    Without `options.exif`, a picture that has an orientation is unusable.
    """
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return _converted(image, content, options, limit)
    except (Unusable, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unusable(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise Unusable(f"is not a usable image: {error}") from None


def size_of(content: bytes) -> tuple[int, int]:
    """Return the height and width of a result of `to_image`."""
    with Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]) as image:
        return image.height, image.width


def _converted(image: ImageFile.ImageFile, content: bytes, options: Load, limit: int) -> bytes:
    check_size(3 * image.width * image.height, limit, f"has {image.width} x {image.height} pixels, which take")
    has_frames = _has_frames(image, content)
    if has_frames and options.frame is None:
        raise Unusable("has several frames; add `frame: first` to the step, or keep the file with `as: bytes`")
    top = full_range(image, content)
    undo = _UNDO_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if undo is not None and options.exif is None:
        raise Unusable(
            "has an EXIF orientation, and the record could hold coordinates; add `exif: apply` to the step if they "
            "refer to the image as a viewer shows it, or `exif: ignore` if to the pixels as they are stored"
        )
    turns = undo is not None and options.exif == "apply"
    encoding = options.encode or ("jpeg" if _is_lossy(image, content) else "png")
    keeps_size = resized(image.height, image.width, options.resize) == (image.height, image.width)
    if image.mode == "RGB" and keeps_size and not (top or turns):
        if image.format in ("JPEG", "MPO") and encoding == "jpeg":
            image.draft("RGB", (1, 1))  # The smallest scale still reads every byte.
            image.load()
            _check_markers(content)
            return content if undo is None else _without_metadata(content)
        is_plain = undo is None and not (has_frames or image.has_transparency_data)
        if image.format == "PNG" and encoding == "png" and is_plain and _has_sound_chunks(content):
            image.load()
            return content
    picture = to_8_bits(content, top, options.white) if top else image
    picture = _rgb(ImageOps.exif_transpose(picture) if turns else picture)
    if image.format == "TIFF" and undo is not None and not turns:
        picture = picture.transpose(undo)  # Pillow turns a TIFF as it loads it.
    return _encoded(picture, options.resize, encoding, limit)


def _has_frames(image: ImageFile.ImageFile, content: bytes) -> bool:
    """Return whether a file has several frames or pages. A preview, a gain map or a smaller copy is none."""
    if not getattr(image, "is_animated", False):
        return False
    if image.format == "MPO":
        entries = getattr(image, "mpinfo", {}).get(_MP_ENTRIES, ())
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)
    if image.format == "TIFF":
        with Image.open(io.BytesIO(content), formats=["TIFF"]) as pages:
            kinds = (page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(pages))
            return any(not kind & _TIFF_COPY_OR_MASK for kind in itertools.islice(kinds, 1, None))
    return True


def _is_lossy(image: Image.Image, content: bytes) -> bool:
    if image.format == "TIFF":
        return "jpeg" in image.info.get("compression", "")
    if image.format == "WEBP":
        return not _is_lossless_webp(content)
    if image.format == "JPEG2000":
        return _REVERSIBLE_WAVELET.search(content) is None
    if image.format == "AVIF":
        return _RGB_CODED_AVIF.search(content) is None
    return image.format in ("JPEG", "MPO")


def _is_lossless_webp(webp: bytes) -> bool:
    at = 12
    while (name := webp[at : at + 4]) not in (b"VP8L", b"VP8 ", b""):
        size = int.from_bytes(webp[at + 4 : at + 8], "little")
        at += 24 if name == b"ANMF" else 8 + size + size % 2  # A frame's chunks lie within its own.
    return name == b"VP8L"


def _encoded(picture: Image.Image, resize: Resize | None, encoding: str, limit: int) -> bytes:
    height, width = resized(picture.height, picture.width, resize)
    check_pixels(height, width, limit)
    if resize:
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    picture.info.clear()
    picture.save(output := io.BytesIO(), encoding, **_ENCODER_OPTIONS[encoding])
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


def _has_sound_chunks(png: bytes) -> bool:
    """Return whether a PNG's chunks have the right CRCs up to its end. TensorFlow checks that, and Pillow does not."""
    at, view = 8, memoryview(png)
    while (end := at + 12 + int.from_bytes(png[at : at + 4])) <= len(png):
        if zlib.crc32(view[at + 4 : end - 4]) != int.from_bytes(png[end - 4 : end]):
            return False
        if png.startswith(b"IEND", at + 4):
            return True
        at = end
    return False


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
