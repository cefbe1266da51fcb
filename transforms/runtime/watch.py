"""While a part is converted, code deep inside the steps reports here what the part's records depend on.

Outside an incremental build nobody watches, and reporting does nothing.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Watch:
    missed: set[int] = field(default_factory=set)
    """The `id` of each artifact that a value did not fit, such as a vocabulary that lacked a token."""
    files: set[str] = field(default_factory=set)
    """The media files that were asked for, whether or not they exist."""


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def current_watch() -> Watch | None:
    return _watch.get()


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Have this thread report to `watch`."""
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)
