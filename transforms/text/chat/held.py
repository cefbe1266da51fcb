"""Chats that a caller holds as Python's lists and dicts keep their spelling on their way into Arrow."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from recordmill.schemas.spec import Spec
from recordmill.transforms.rows.written import with_written


def chat_columns(spec: Spec) -> frozenset[str]:
    """Return the names of the columns that a spec reads as chats or their tools."""
    chats = [step.tokenize for step in spec.steps if step.tokenize and step.tokenize.chat]
    return frozenset(name for options in chats for name in (*options.inputs, options.tools_column) if name)


def with_exact_chats(name: Any, values: Iterable[Any], chats: frozenset[str]) -> Any:
    """Return a column's values, in which messages and tools carry their JSON text. `chats` are the `chat_columns`.

    A column of messages counts whatever its name, since a step may yet rename it.
    """
    if not chats or str(getattr(values, "dtype", "object")) != "object":
        return values
    lists = (value for value in values if isinstance(value, list | tuple | np.ndarray) and len(value))
    first: Sequence[Any] | np.ndarray = next(lists, [None])
    if isinstance(first[0], dict) and (name in chats or "role" in first[0] or "from" in first[0]):
        return with_written(values)
    return values
