"""A file can be usable and yet not be stored as its owner may expect. Such files are counted in a warning."""

from enum import Enum


class Remark(Enum):
    """Each value is what the warning says before the number of files, and the advice after it."""

    TURNED = (
        "images that were turned as their EXIF orientation says",
        "boxes and sizes that refer to the unturned pixels need `exif: ignore`",
    )
    REDUCED = ("images whose deeper samples were scaled to 8 bits", "`as: bytes` keeps them as they are")
    CLIPPED = ("sounds that passed [-1, 1] in lossy decoding or resampling, and were clipped", "`as: bytes` keeps them")
    OUTSIDE_ROOT = (
        "files that were read from outside the step's `root`",
        "set `root` to a folder that holds them, or `confine: true` to reject their rows",
    )
