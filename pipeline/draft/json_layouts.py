"""Detecting where the rows of a JSON file are, and whether they are objects or arrays."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from recordmill.pipeline.draft.chats import is_chat
from recordmill.pipeline.draft.delimited import distinct_names
from recordmill.pipeline.draft.document import Entry, format_names
from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.sources.formats.text_file import TextFile

_MAX_PARSED_BYTES = 32 << 20
_MAX_ROWS = 300
_ARRAY_OF_ROWS = re.compile(r'"([^"\\]+)"\s*:\s*\[\s*([{\[])')
_OBJECT_OF_OBJECTS = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{')


def json_format(head: str, lines: list[str], *, named: str | None) -> str | None:
    """Return "json" or "jsonl", or None if the text is neither. `named` is the format that the suffix names."""
    filled = [line for line in lines if line.strip()]
    if re.match(r"\s*\[", head):
        if filled[1:] and all(isinstance(_parse_or_none(line), list) for line in filled[:2]):
            return "jsonl"
        return "json" if re.match(r'\s*\[\s*(\{|\[\s*["\d\[{-])', head) else None
    if not re.match(r'\s*\{\s*["}]', head):
        return None
    is_open = bool(filled) and filled[0].rstrip().endswith((",", "[", ":"))
    if filled[1:] and filled[1].startswith("{") and not (is_open and (named != "jsonl" or _parse_or_none(head))):
        return "jsonl"
    first = _parse_or_none(filled[0]) if filled and len(filled[0]) <= _MAX_PARSED_BYTES else None
    if not isinstance(first, dict):
        return "json"
    is_table = (
        _array_lengths(first, dict)
        or _is_pandas_split(first)
        or (named != "jsonl" and (_keyed_layout(first) or _array_lengths(first, list)))
    )
    is_one_chat = named == "jsonl" and any(map(is_chat, first.values()))
    return "json" if len(filled) == 1 and is_table and not is_one_chat else "jsonl"


def jsonl_options(lines: list[str]) -> list[Entry]:
    """Return a JSON Lines source's entries, starting with `format`."""
    return [
        Entry("format", "jsonl"),
        *_column_entries([_parse_or_none(line) for line in lines[:_MAX_ROWS] if line.strip()]),
    ]


def json_options(text: TextFile) -> tuple[list[Entry], list[str]]:
    """Return a JSON source's entries, starting with `format`, and notes on what is left out."""
    entries, head = [Entry("format", "json")], text.head[text.start :]
    if not head.lstrip().startswith(b"{"):
        return [*entries, *_column_entries(_first_items(head.decode(errors="replace"), 0))], []
    content = (head + text.stream.read(max(_MAX_PARSED_BYTES - len(head), 0)))[:_MAX_PARSED_BYTES].decode(
        errors="replace"
    )
    document = _parse_or_none(content)
    is_cut = document is None and (len(head) > _MAX_PARSED_BYTES or bool(text.stream.read(1)))
    if document is None:
        at, rows, keys = _longest_array(content)
        layout = "objects by key" if _OBJECT_OF_OBJECTS.match(content) else None
    else:
        layout = None if _is_pandas_split(document) else _keyed_layout(document)
        arrays = _array_lengths(document, dict) or ({} if layout else _array_lengths(document, list))
        at = "data" if _is_pandas_split(document) else max(arrays, key=arrays.__getitem__, default=None)
        rows, keys = document.get(at, [])[:_MAX_ROWS], list(document)
    if at is None and layout:
        raise InputError(
            f"{text.path} holds {layout}, which is not read; save it as an array of rows, "
            'as pandas does with to_json(orient="records")'
        )
    if at is None:
        reach = f" in its first {format_size(_MAX_PARSED_BYTES)}; name it with `at` in a spec" if is_cut else ""
        raise InputError(f"{text.path} holds a JSON object, but no array of objects that could be the rows{reach}")
    columns = _column_entries(rows)
    if document and _is_pandas_split(document):
        columns = [Entry("columns", distinct_names(list(map(str, document["columns"]))))]
        keys.remove("columns")
    others = [key for key in keys if key != at]
    notes = [f"Left out: what the file holds beside {at!r}, under {format_names(others)}."] if others else []
    if is_cut:
        notes.append(
            f"Only the first {format_size(_MAX_PARSED_BYTES)} were searched. Any key further on is left out too."
        )
    return [*entries, Entry("at", at), *columns], notes


def _parse_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _array_lengths(document: dict[str, Any], kind: type) -> dict[str, int]:
    """Return the length of each array in a document whose items are of type `kind`, by its key."""
    arrays = {key: rows for key, rows in document.items() if isinstance(rows, list) and rows}
    return {key: len(rows) for key, rows in arrays.items() if isinstance(rows[0], kind)}


def _is_pandas_split(document: dict[str, Any]) -> bool:
    """Return whether a document has names under `columns` and arrays under `data`, as pandas' orient="split" has."""
    names = document.get("columns")
    return (
        isinstance(names, list) and "data" in _array_lengths(document, list) and len(names) == len(document["data"][0])
    )


def _keyed_layout(document: dict[str, Any]) -> str | None:
    """Name the layout of a document that is a whole table but has no array of rows. Return None for any other."""
    values = list(document.values())
    if not values:
        return None
    if all(isinstance(value, dict) and value for value in values):
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
            return "an object for each column, as pandas' to_json writes by default"
        if values[1:] and all(value.keys() & values[0].keys() for value in values):
            return 'objects by key, as pandas\' to_json writes with orient="index" or "columns"'
    if values[1:] and all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        return "an array for each column"
    return None


def _longest_array(content: str) -> tuple[str | None, list[Any], list[str]]:
    """Guess the rows of a document that is too large to parse. Return their key, their first items, and all array keys.

    The array with the most text before the next array most likely holds the rows.
    """
    found = list(_ARRAY_OF_ROWS.finditer(content))
    counts = Counter(match[1] for match in found)
    once = [match for match in found if counts[match[1]] == 1]
    if not once:
        return None, [], []
    ends = [*(match.start() for match in once[1:]), len(content)]
    best, _ = max(zip(once, ends, strict=True), key=lambda pair: (pair[0][2] == "{", pair[1] - pair[0].start()))
    return best[1], _first_items(content, best.end(1)), [match[1] for match in once]


def _first_items(content: str, start: int) -> list[Any]:
    """Return the first complete items of the array that opens after the offset `start`."""
    items: list[Any] = []
    decoder, gap, at = json.JSONDecoder(), re.compile(r"[\s,]*"), content.find("[", start) + 1
    while len(items) < _MAX_ROWS:
        try:
            item, at = decoder.raw_decode(content, gap.match(content, at).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError):
            break
        items.append(item)
    return items


def _column_entries(rows: Sequence[Any]) -> list[Entry]:
    """Return a `columns` entry with made-up names if most rows are arrays, or else no entry."""
    widths = Counter(len(row) for row in rows if isinstance(row, list) and row)
    if 2 * widths.total() <= len(rows):
        return []
    names = distinct_names([""] * widths.most_common(1)[0][0])
    return [Entry("columns", names, "the rows are arrays; name their items here")]
