"""Printing to the terminal. Control characters in the data are always escaped."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from recordmill.schemas.errors import printable

if TYPE_CHECKING:
    from recordmill.transforms.records.decode.single import Record
    from recordmill.transforms.records.formatting import TokenLookup
    from recordmill.transforms.text.transcripts import Transcript

_TEXT_WIDTH, _NUMBERS_WIDTH = 2000, 200
"""About how many characters of one value are shown."""
_HIGHLIGHT = "\x1b[30;42m{}\x1b[0m"


def echo(text: str = "") -> None:
    """Print text on standard output."""
    print(printable(text))


def warn(text: str, kind: str = "warning") -> None:
    """Print text on standard error, after the label `kind`."""
    print(f"{kind}: {printable(text)}", file=sys.stderr)


@contextmanager
def guard_output(outcome: str) -> Iterator[None]:
    """Guard the printing of a result, so that a failure to print does not fail a change that is already made."""
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()
    except OSError as error:
        discard_stdout()
        try:
            warn(f"{outcome}, but the result could not be printed: {error.strerror or error}")
        except OSError:  # Both streams go to the same full disk.
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())


def discard_stdout() -> None:
    """Redirect standard output, including what is still buffered, to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: Any) -> None:
    """Print strict JSON on one line. Non-ASCII text is escaped only if the line has an unprintable character."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    print(text if text.isprintable() else json.dumps(value, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]], *, numbers: Collection[int] = (), indent: int = 2) -> None:
    """Print aligned columns, never wrapped or cut. Those whose indices are in `numbers` align to the right."""
    from rich.cells import cell_len

    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[at] + cell if at in numbers else cell + gaps[at] for at, cell in enumerate(row)]
        print(" " * indent + "  ".join(padded).rstrip())


def one_line(text: str) -> str:
    """Escape control characters, line feeds and tabs."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def print_record(
    title: str, record: "Record", tokens: Mapping[str, "TokenLookup"], transcripts: Sequence["Transcript"] = ()
) -> None:
    """Print a record as a table, followed by the transcripts of its chats. `tokens` decodes features that hold ids."""
    from recordmill.transforms.records.formatting import brief, is_textual

    echo(one_line(title))
    wide = {name for name, value in record.items() if name in tokens or is_textual(value)}
    wide -= {transcript.feature for transcript in transcripts}
    widths = dict.fromkeys(record, _NUMBERS_WIDTH) | dict.fromkeys(wide, _TEXT_WIDTH)
    print_table([(name, brief(value, widths[name], tokens.get(name))) for name, value in record.items()])
    for transcript in transcripts:
        _print_transcript(transcript)
    echo()


def _print_transcript(transcript: "Transcript") -> None:
    """Print a transcript. Trained lines are marked in a margin, which works without colour and cannot be faked."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"  {one_line(f'{transcript.feature} as text ({transcript.summary})')}")
    for segment in transcript.segments:
        margin = f"{'trained' * segment.trained:>11}"
        if segment.is_elision:
            print(f"{margin} : {one_line(segment.text)}")
            continue
        for line in map(one_line, re.findall(r"[^\n]*\n|[^\n]+", segment.text)):
            print(f"{margin} | {_HIGHLIGHT.format(line) if segment.trained and has_colour else line}")
