"""The errors that users see, each with its exit status."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from recordmill.schemas.urls import without_secrets

Location = tuple[str | int, ...]
"""A location in a spec, such as `("steps", 2, "filter")`."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RecordmillError(Exception):
    """The base class of the errors that are shown to the user without a traceback.

    Example:
        try:
            build("spec.yaml", "datasets/pairs")
        except RecordmillError as error:
            print(error, file=sys.stderr)
            sys.exit(error.exit_status)
    """

    exit_status = 1
    _tagged_with_step = True  # Beam then re-raises the error as it is, without its own suffix or log line.

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class SpecError(RecordmillError):
    """A mistake in the spec or on the command line.

    Args:
        message: What is wrong.
        at: The key at fault, such as `("steps", 2, "filter")`. It is shown to the user as a file and line.
    """

    exit_status = 2

    def __init__(self, message: str, at: Location | None = None) -> None:
        super().__init__(message)
        self.at = at


class InputError(RecordmillError):
    """An input that cannot be read at all.

    Args:
        message: What is wrong.
        position: The position of the row at fault. It is shown to the user as a file and line.
    """

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


class TypesChanged(InputError):
    """Rows that do not fit the types inferred from the head of the input. The launcher widens the types and retries."""


class CheckError(RecordmillError):
    """A failure of one of the spec's `checks`. Nothing was published."""

    exit_status = 3


@contextmanager
def error_location(*at: str | int) -> Iterator[None]:
    """Set the location `at` on any `SpecError` that is raised inside the block without one."""
    try:
        yield
    except SpecError as error:
        if error.at is None:
            error.at = at
        raise


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """Return a message that `name` is an unknown `kind`, with the nearest valid name or else the first 20."""
    names = {choice.casefold(): choice for choice in valid}
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"unknown {kind} {name!r}; did you mean {names[nearest[0]]!r}?"
    if not names:
        return f"unknown {kind} {name!r}; there are none"
    choices = ", ".join(repr(choice) for choice in list(names.values())[:20])
    return f"unknown {kind} {name!r}; choose from {choices}{', ...' if len(names) > 20 else ''}"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(value: object, width: int = 60) -> str:
    """Format a value for a message: quoted if it is text, on one line, and cut to `width`."""
    if isinstance(value, bytes):
        value = value[: 4 * width].decode(errors="backslashreplace")
    text = repr(value[: 2 * width]) if isinstance(value, str) else str(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."
