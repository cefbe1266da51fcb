"""Text for the terminal. Data never reaches it with its control characters raw."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from recordmill.schemas.errors import printable


def say(text: str = "") -> None:
    """Print a result."""
    print(printable(text))


def warn(text: str, kind: str = "warning") -> None:
    print(f"{kind}: {printable(text)}", file=sys.stderr)


@contextmanager
def reporting_done(outcome: str) -> Iterator[None]:
    """Print the report of a change that has been made. If that fails, the exit status must not deny the change."""
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        discard_results()
    except OSError as error:
        discard_results()
        try:
            warn(f"{outcome}, but the result could not be printed: {error.strerror or error}")
        except OSError:  # Both streams go to the same full disk.
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())


def discard_results() -> None:
    """Send what standard output still holds, and all that follows, nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say_json(value: Any) -> None:
    """Print strict JSON on one line. Text stays readable unless it holds what a terminal or a line reader acts on."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    print(text if text.isprintable() else json.dumps(value, allow_nan=False))


def say_table(rows: Sequence[Sequence[str]], *, numbers: Collection[int] = (), indent: int = 2) -> None:
    """Print aligned columns, never wrapped or cut. Those whose indices are in `numbers` align to the right."""
    from rich.cells import cell_len

    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[at] + cell if at in numbers else cell + gaps[at] for at, cell in enumerate(row)]
        print(" " * indent + "  ".join(padded).rstrip())


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
