"""Pickling of the summaries that a dataset stores. Loading one can create only allow-listed classes."""

import io
import pickle
from enum import Enum
from typing import Any

_ALLOWED_MODULES = (
    "recordmill.schemas.",
    "recordmill.transforms.accounting.",
    "recordmill.transforms.incremental.states",
    "recordmill.transforms.kernels.spans",
    "recordmill.transforms.stats.",
    "recordmill.transforms.steps.fitting.",
    "recordmill.transforms.text.table",
)
_ALLOWED_NAMES = {
    ("collections", "Counter"),
    ("fractions", "Fraction"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle an enum member by value. Some Python releases would use `getattr`, which is not allowed."""
        return (type(value), (value.value,)) if isinstance(value, Enum) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED_NAMES:
            return super().find_class(module, name)
        if module.startswith(_ALLOWED_MODULES) and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"a summary cannot hold {module}.{name}")


def dump_summary(summary: Any) -> bytes:
    content = io.BytesIO()
    _Pickler(content, protocol=5).dump(summary)
    return content.getvalue()


def load_summary(content: bytes) -> Any:
    """Unpickle a summary. Raise `pickle.UnpicklingError` if it names anything outside the allow-lists."""
    return _Unpickler(io.BytesIO(content)).load()
