"""Recognition, by their first bytes, of files that no source format reads."""

import re

LFS_POINTER = "a Git LFS pointer, not the data that it stands for; fetch that with `git lfs pull`"
LFS_POINTER_BYTES = 1024
"""The maximum size of a Git LFS pointer."""
NEEDS_MEMBERS = 'name the files to read from it with `members`, such as `members: "**/*"`'

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_OTHER_ARCHIVES = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR"}


def is_lfs_pointer(head: bytes) -> bool:
    return _LFS_POINTER.match(head) is not None


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \x00")


def unreadable_kind(head: bytes) -> str | None:
    """Return what a file is and what to do about it, or None unless it is of a kind that cannot be read."""
    if is_lfs_pointer(head):
        return LFS_POINTER
    for signature, name in _OTHER_ARCHIVES.items():
        if head.startswith(signature):
            return f"a {name} archive; unpack it, or pack its files as tar or zip"
    return None
