"""Validation of JSON rows, and their split into entries. With `columns`, rows are arrays whose items get keys."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels import json_scanner as json
from recordmill.transforms.kernels.arrays import STRING, Indices, ranges
from recordmill.transforms.kernels.json_scanner import Children, scan
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.sources.formats.text_file import check_texts
from recordmill.transforms.sources.reader import ReadPlan

_PROBLEMS = {
    json.NO_VALUE: "expected a value",
    json.NO_KEY: "expected a key in double quotes",
    json.NO_COLON: "expected a colon",
    json.NO_COMMA: "expected a comma or a closing bracket",
    json.CONTROL: "a control character in a string must be escaped",
    json.BAD_ESCAPE: "a backslash starts no valid escape",
    json.TRAILING: "more text follows the value",
}


def too_deep_message(read_plan: ReadPlan) -> str:
    limit = read_plan.limits.max_nesting
    return f"the JSON is nested deeper than the limit of {limit}; raise limits.max_nesting if that is meant"


def parse_entries(texts: Spans, position: Indices, read_plan: ReadPlan) -> tuple[Children, list[RowError]]:
    """Return the entries of each row, and errors for the rows that cannot be parsed."""
    names = read_plan.options.columns
    row_errors = check_texts(texts, position, read_plan)
    ends = texts.ends.copy()
    for row_error in row_errors:
        ends[row_error.rows] = texts.starts[row_error.rows]
    opening = json.OPEN_ARRAY if names else json.OPEN_OBJECT
    children = scan(Spans(texts.data, texts.starts, ends), opening, read_plan.limits.max_nesting)
    if (is_too_deep := children.status == json.TOO_DEEP).any():
        raise InputError(too_deep_message(read_plan), int(position[is_too_deep.argmax()]))
    if not read_plan.seen and (children.status == json.OTHER_KIND).any() and not (children.status == json.VALID).any():
        row = int((children.status == json.OTHER_KIND).argmax())
        _check_kind_of_rows(texts.item(row).lstrip(), int(position[row]), bool(names))
    row_errors += _syntax_errors(texts, children, "array, since `columns` is set" if names else "object")
    if names:
        children, miscounted = _with_keys(children, names)
        row_errors += miscounted
    return children, row_errors


def _check_kind_of_rows(text: bytes, position: int, has_columns: bool) -> None:
    """Raise `InputError` if the rows are arrays without `columns`, or objects with it. `text` is one such row."""
    if text.startswith(b"[") and not has_columns:
        advice = "name their items with the source's `columns`, as in `columns: [text, label]`"
        raise InputError(f"the rows are arrays, such as {excerpt(text)}, and not objects; {advice}", position)
    if text.startswith(b"{") and has_columns:
        raise InputError("the rows are objects, whose keys name the columns; leave out `columns`", position)


def _with_keys(items: Children, names: list[str]) -> tuple[Children, list[RowError]]:
    """Give each array item its name from `columns`. An array of the wrong length gets nulls and a row error."""
    lengths = np.diff(items.offsets)
    wrong = (lengths != len(names)) & (items.status == json.VALID)
    indices = np.minimum(ranges(np.zeros_like(lengths), lengths), len(names) - 1)
    padded = items.padded.only(np.append(np.repeat(~wrong, lengths), False)) if wrong.any() else items.padded
    row_errors = row_errors_at(
        np.flatnonzero(wrong),
        Reason.FIELD_COUNT,
        lambda row: f"expected {len(names)} items, as in `columns`, but found {lengths[row]}",
    )
    return replace(items, keys=Spans.of(pa.array(names, STRING))[indices], padded=padded), row_errors


def _syntax_errors(texts: Spans, children: Children, expected: str) -> list[RowError]:
    """Return row errors for the texts that are not valid JSON, or not of the `expected` kind."""

    def broken(row: int) -> str:
        text, at = texts.item(row), children.stops[row] - texts.starts[row]
        if at >= len(text):
            return "the JSON ends too early; a quote or bracket is not closed"
        column = len(text[:at].decode(errors="replace")) + 1
        return f"the JSON is broken at character {column}, {excerpt(text[at:], 24)}: {_PROBLEMS[children.status[row]]}"

    def other_kind(row: int) -> str:
        return f"a row must be a JSON {expected}, but this is {excerpt(texts.item(row))}"

    return [
        *row_errors_at(np.flatnonzero(children.status > json.OTHER_KIND), Reason.BAD_JSON, broken),
        *row_errors_at(np.flatnonzero(children.status == json.OTHER_KIND), Reason.BAD_JSON, other_kind),
    ]
