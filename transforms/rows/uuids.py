"""Finding the UUIDs in a stored type. They are read as text."""

from collections.abc import Iterator

import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, canonical_type, leaf_type


def uuid_paths(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    """Yield `path` if its type as stored is that of UUIDs, or else the paths of such fields below it."""
    yield from _differing(path, canonical_type(kind), canonical_type(kind, uuid=BINARY))


def _differing(path: tuple[str, ...], spelled: pa.DataType, stored: pa.DataType) -> Iterator[tuple[str, ...]]:
    if spelled == stored:
        return
    if not pa.types.is_struct(leaf_type(spelled)):
        yield path
        return
    for one, other in zip(leaf_type(spelled), leaf_type(stored), strict=True):
        yield from _differing((*path, one.name), one.type, other.type)
