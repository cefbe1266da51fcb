"""Summaries are kept in a dataset as pickles. Reading one can make only our summary classes and arrays."""

import io
import pickle
from enum import Enum
from typing import Any

_OWN_MODULES = (
    "recordmill.schemas.",
    "recordmill.transforms.accounting.",
    "recordmill.transforms.incremental.states",
    "recordmill.transforms.kernels.spans",
    "recordmill.transforms.stats.",
    "recordmill.transforms.steps.fitting.",
    "recordmill.transforms.text.table",
)
_OTHERS = {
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
        """Name an enum's member by its value. Some releases of Python would call `getattr` instead."""
        return (type(value), (value.value,)) if isinstance(value, Enum) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _OTHERS:
            return super().find_class(module, name)
        if module.startswith(_OWN_MODULES) and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"a summary cannot hold {module}.{name}")


def dump_summary(summary: Any) -> bytes:
    content = io.BytesIO()
    _Pickler(content, protocol=5).dump(summary)
    return content.getvalue()


def load_summary(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()
