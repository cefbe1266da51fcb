"""Recording of what a partition's records depend on, for incremental builds.

Steps report to `current_dependencies()` while a partition is converted. In other builds that returns None.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Dependencies:
    """The dependencies found while converting one partition."""

    missed: set[int] = field(default_factory=set)
    """The `id` of each artifact that did not cover some value, such as a vocabulary that lacked a token."""
    files: set[str] = field(default_factory=set)
    """The media files that were requested, whether or not they exist."""


_current: ContextVar[Dependencies | None] = ContextVar("dependencies", default=None)


def current_dependencies() -> Dependencies | None:
    return _current.get()


@contextlib.contextmanager
def record_dependencies(dependencies: Dependencies) -> Iterator[None]:
    """Collect what this thread reports within the block."""
    token = _current.set(dependencies)
    try:
        yield
    finally:
        _current.reset(token)
