"""`recordmill encode`, `decode`, `parser` and `transform`, which apply a version's recipe outside a build."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recordmill.pipeline.commands.console import echo, print_json
from recordmill.pipeline.commands.options import DatasetArgument, FeaturesOption, VersionOption
from recordmill.schemas.errors import InputError

if TYPE_CHECKING:
    from recordmill.loaders.tokenizer import FeatureIds

app = typer.Typer()

_Rows = list[dict[str, Any]]
_FeatureOption = Annotated[str, typer.Option(metavar="NAME", help="A feature that holds ids.", show_default=False)]


@app.command()
def encode(dataset: DatasetArgument, feature: _FeatureOption, version: VersionOption = None) -> None:
    """Turn each line of text on stdin into a feature's ids."""
    from recordmill.pipeline.id_lines import encode_lines

    encode_lines(_feature_ids(dataset, version, feature), sys.stdin.buffer, sys.stdout.buffer)


@app.command()
def decode(dataset: DatasetArgument, feature: _FeatureOption, version: VersionOption = None) -> None:
    """Turn each line of ids on stdin back into text."""
    from recordmill.pipeline.id_lines import decode_lines

    ids = _feature_ids(dataset, version, feature)
    decode_lines(ids.vocabulary, sys.stdin.buffer, sys.stdout.buffer, whole=ids.holds_several)


@app.command()
def parser(dataset: DatasetArgument, version: VersionOption = None) -> None:
    """Print a TensorFlow parse function that needs no recordmill."""
    from recordmill.loaders.tf_source import parser_source
    from recordmill.transforms.dataset.versions import find_version

    echo(parser_source(find_version(dataset, version)[1]))


@app.command()
def transform(
    dataset: DatasetArgument,
    features: FeaturesOption = None,
    without: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Not this feature; may repeat.")] = None,
    trusted: Annotated[bool, typer.Option("--trusted", help="Run the python steps that the version keeps.")] = False,
    version: VersionOption = None,
) -> None:
    """Turn each JSON line of standard input into the features that the build would give it."""
    from recordmill.loaders import open_dataset
    from recordmill.pipeline.id_lines import read_line_blocks
    from recordmill.transforms.accounting.rejects import to_jsonable

    opened, done = open_dataset(dataset, version), 0

    def convert(rows: _Rows) -> _Rows:
        with contextlib.redirect_stdout(sys.stderr):  # What a python step prints must not mix with the result.
            return list(opened.transform(rows, features or None, without or (), trusted=trusted))

    convert([])  # Refuse a version that cannot be served before waiting for input.
    for block in read_line_blocks(sys.stdin.buffer):
        lines = block.split(b"\n")[:-1]
        numbers = [done + index for index, line in enumerate(lines, 1) if line.strip()]
        rows, problem = _parse_json_lines([line for line in lines if line.strip()])
        results, rejection = _convert_until_rejected(convert, rows)
        for result in results:
            print_json({name: to_jsonable(value) for name, value in result.items()})
        sys.stdout.flush()
        if rejection or problem:
            raise InputError(f"stdin, line {numbers[len(results)]}: {rejection or problem}")
        done += len(lines)


def _feature_ids(dataset: str, version: str | None, feature: str) -> "FeatureIds":
    from recordmill.loaders.tokenizer import FeatureIds
    from recordmill.transforms.dataset.versions import find_version

    return FeatureIds(*find_version(dataset, version), feature)


def _parse_json_lines(lines: list[bytes]) -> tuple[_Rows, str | None]:
    """Return the rows before the first line that is not a JSON object, and what is wrong with that line."""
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


def _convert_until_rejected(convert: Callable[[_Rows], _Rows], rows: _Rows) -> tuple[_Rows, str | None]:
    """Return the results before the first rejected row, and why it was rejected. The row is found by bisection."""
    from recordmill.transforms.serving.rows import RejectedRow

    try:
        return convert(rows), None
    except InputError as error:
        if len(rows) == 1:
            return [], error.problem if isinstance(error, RejectedRow) else str(error)
    first, problem = _convert_until_rejected(convert, rows[: len(rows) // 2])
    if problem:
        return first, problem
    rest, problem = _convert_until_rejected(convert, rows[len(rows) // 2 :])
    return first + rest, problem
