"""Finding the UUID fields in a stored Arrow type. They are read as text."""

from collections.abc import Iterator

import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, canonical_type, leaf_type


def uuid_paths(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    """Yield `path` if `kind` holds UUIDs, or else the paths of the UUID fields inside it."""
    yield from _differing_paths(path, canonical_type(kind), canonical_type(kind, uuid=BINARY))


def _differing_paths(path: tuple[str, ...], as_text: pa.DataType, as_bytes: pa.DataType) -> Iterator[tuple[str, ...]]:
    if as_text == as_bytes:
        return
    if not pa.types.is_struct(leaf_type(as_text)):
        yield path
        return
    for one, other in zip(leaf_type(as_text), leaf_type(as_bytes), strict=True):
        yield from _differing_paths((*path, one.name), one.type, other.type)
