"""The errors that users see, each with its exit status."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from recordmill.schemas.urls import without_secrets

Location = tuple[str | int, ...]
"""A place in a spec, such as `("steps", 2, "filter")`."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RecordmillError(Exception):
    """A failure with a message that is complete without a traceback."""

    exit_status = 1
    _tagged_with_step = True  # Beam then re-raises the error as it is, without its own suffix or log line.

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class SpecError(RecordmillError):
    """The spec or the command line is wrong. `at` is turned into a file and line before the user sees it."""

    exit_status = 2

    def __init__(self, message: str, at: Location | None = None) -> None:
        super().__init__(message)
        self.at = at


class InputError(RecordmillError):
    """An input cannot be read at all. `position` is turned into a file and line before the user sees it."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


class TypesChanged(InputError):
    """Some rows do not fit the types that the head of the input showed. A launcher plans again from all the input."""


class CheckError(RecordmillError):
    """The data failed one of the spec's checks, and nothing was published."""

    exit_status = 3


@contextmanager
def located(*at: str | int) -> Iterator[None]:
    """Give a place in the spec to any `SpecError` raised without one."""
    try:
        yield
    except SpecError as error:
        if error.at is None:
            error.at = at
        raise


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest valid name or else the first few."""
    names = {choice.casefold(): choice for choice in valid}
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"unknown {kind} {name!r}; did you mean {names[nearest[0]]!r}?"
    if not names:
        return f"unknown {kind} {name!r}; there are none"
    listed = ", ".join(repr(choice) for choice in list(names.values())[:20])
    return f"unknown {kind} {name!r}; choose from {listed}{', ...' if len(names) > 20 else ''}"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(value: object, width: int = 60) -> str:
    """A value as it is quoted in a message: on one line and cut to `width`."""
    if isinstance(value, bytes):
        value = value[: 4 * width].decode(errors="backslashreplace")
    text = repr(value[: 2 * width]) if isinstance(value, str) else str(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."
