"""An object that is needed as it was written carries its own JSON text, in a field beside the others.

The objects of a column share one order of keys and one type for each key, and cannot tell null from absent. The text
goes wherever its object goes, through SQL, exchanges and `python` steps, and gives all that back in the end. The fields
still decide the values, so a step that changes one is obeyed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import WRITTEN

_ABSENT: Any = object()


def as_written(value: Any) -> Any:
    """Return the value of a cell as its JSON had it. An object without its text loses its null fields."""
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(text := value.get(WRITTEN), str):
        return _restored(value, parsed(text))
    return {key: as_written(item) for key, item in value.items() if item is not None}


def parsed(text: str) -> Any:
    """Return the value that some JSON text spells, or else the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def respaced(text: str) -> str:
    """Return the JSON text of an array or an object with the spaces and escapes that `with_written` gives it."""
    value = parsed(text)
    return text if value is text else _dumped(value)


def holds_written(kind: pa.DataType) -> bool:
    """Return whether some of the objects in a type carry their text."""
    fields = [kind.field(index) for index in range(kind.num_fields)]
    return any(field.name == WRITTEN or holds_written(field.type) for field in fields)


def with_written(values: Iterable[Any], kind: pa.DataType | None = None) -> list[Any]:
    """Return Python's values as the JSON reader would give them in a column of some type.

    Without a type, the objects carry their text, and a key that holds more than one kind of single value is text.
    """
    values = [_plain(value) for value in values]
    kind = _type_for(values) if kind is None else kind
    return [_with_written(value, kind) for value in values]


def _plain(value: Any) -> Any:
    """Return a value in JSON's own types. pandas holds a list from Arrow as an array, whose nulls mean nothing."""
    if isinstance(value, np.ndarray):
        return as_written([_plain(item) for item in value])
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _type_for(values: list[Any]) -> pa.DataType:
    kinds: dict[str, set[type]] = {}
    for item in (item for value in values for item in (value if isinstance(value, list) else [value])):
        for key, field in item.items() if isinstance(item, dict) else ():
            kinds.setdefault(key, set()).update([type(field)] * (field is not None))
    own = {key: pa.null() for key, found in kinds.items() if found <= {int, float} or found == {bool}}
    return pa.struct({**own, WRITTEN: pa.large_string()})


def _with_written(value: Any, kind: pa.DataType) -> Any:
    if pa.types.is_large_string(kind):
        return value if value is None or isinstance(value, str) else _dumped(value)
    if isinstance(value, list):
        return [_with_written(item, getattr(kind, "value_type", kind)) for item in value]
    if not (isinstance(value, dict) and pa.types.is_struct(kind)):
        return value
    types = {field.name: field.type for field in kind}
    fields = {key: _with_written(item, types.get(key, pa.large_string())) for key, item in value.items()}
    return fields | {WRITTEN: _dumped(value)} if WRITTEN in types else fields


def _dumped(value: Any) -> str:
    """Half of a surrogate pair stays an escape, since Arrow's text cannot hold it."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _restored(value: Any, written: Any) -> Any:
    """Return what was `written`, except where a step has changed the `value` that was read from it."""
    if isinstance(value, dict) and isinstance(written, dict):
        fields = ((key, _restored(value.get(key), written.get(key, _ABSENT))) for key in written | value)
        return {key: item for key, item in fields if item is not _ABSENT and key != WRITTEN}
    if isinstance(value, list) and isinstance(written, list) and len(value) == len(written):
        items = map(_restored, value, written)
        return [None if item is _ABSENT else item for item in items]
    if value is None:
        return written if written is None or written == {} else _ABSENT  # A column has no type for an empty object.
    is_spelled = isinstance(value, str) and not isinstance(written, str)
    return written if value == written or (is_spelled and parsed(value) == written) else as_written(value)
