"""With several sources, a row's original sits in a field named after its source, since formats keep different types.

Tables with different fields can be joined end to end, and each row then has a value in one of them.
"""

import pyarrow as pa

_FIELD = "original in the source "


def from_source(originals: pa.Array, source: str) -> pa.Array:
    return pa.StructArray.from_arrays([originals], [_FIELD + source])


def by_source(originals: pa.Array) -> list[pa.Array]:
    """Return the originals of each source, which are null in the rows of the others, or nothing for a single source."""
    kind = originals.type
    is_wrapped = pa.types.is_struct(kind) and kind.num_fields and kind.field(0).name.startswith(_FIELD)
    return originals.flatten() if is_wrapped else []
