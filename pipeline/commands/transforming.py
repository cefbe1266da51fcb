"""`recordmill transform` turns JSON lines of raw values into JSON lines of features, as they arrive."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from recordmill.pipeline.commands.console import say_json
from recordmill.schemas.errors import InputError

app = typer.Typer()

_Rows = list[dict[str, Any]]


@app.command()
def transform(
    dataset: Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.", show_default=False)],
    features: Annotated[
        list[str] | None, typer.Option("--feature", metavar="NAME", help="Only this feature; may repeat.")
    ] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Not this feature; may repeat.")] = None,
    trusted: Annotated[bool, typer.Option("--trusted", help="Run the python steps that the version keeps.")] = False,
    version: Annotated[str | None, typer.Option(metavar="NAME", help="A version other than the current one.")] = None,
) -> None:
    """Turn each JSON line of standard input into the features that the build would give it."""
    from recordmill.loaders import open_dataset
    from recordmill.pipeline.commands.id_lines import line_blocks
    from recordmill.transforms.accounting.rejects import plain

    opened, done = open_dataset(dataset, version), 0

    def convert(rows: _Rows) -> _Rows:
        with contextlib.redirect_stdout(sys.stderr):  # What a python step prints must not mix with the result.
            return list(opened.transform(rows, features or None, without or (), trusted=trusted))

    convert([])
    for block in line_blocks(sys.stdin.buffer):
        lines = block.split(b"\n")[:-1]
        numbers = [done + index for index, line in enumerate(lines, 1) if line.strip()]
        rows, problem = _parsed([line for line in lines if line.strip()])
        results, rejection = _until_rejected(convert, rows)
        for result in results:
            say_json({name: plain(value) for name, value in result.items()})
        sys.stdout.flush()
        if rejection or problem:
            raise InputError(f"stdin, line {numbers[len(results)]}: {rejection or problem}")
        done += len(lines)


def _parsed(lines: list[bytes]) -> tuple[_Rows, str | None]:
    """Return the rows up to the first line that is none, and what is wrong with that."""
    rows: _Rows = []
    for line in lines:
        try:
            row = json.loads(line.decode())
        except (ValueError, RecursionError) as error:
            return rows, f"this is not JSON: {getattr(error, 'msg', None) or error}"
        if not isinstance(row, dict):
            return rows, "a row must be a JSON object"
        rows.append(row)
    return rows, None


def _until_rejected(convert: Callable[[_Rows], _Rows], rows: _Rows) -> tuple[_Rows, str | None]:
    """Return the results up to the first row that has none, and the reason."""
    from recordmill.transforms.serving.rows import RejectedRow

    try:
        return convert(rows), None
    except InputError as error:
        if len(rows) == 1:
            return [], error.problem if isinstance(error, RejectedRow) else str(error)
    first, problem = _until_rejected(convert, rows[: len(rows) // 2])
    if problem:
        return first, problem
    rest, problem = _until_rejected(convert, rows[len(rows) // 2 :])
    return first + rest, problem
