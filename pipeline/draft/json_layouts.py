"""Where the rows of a JSON file are, and whether they are objects or arrays."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from recordmill.pipeline.draft.chats import is_chat
from recordmill.pipeline.draft.tables import distinct
from recordmill.pipeline.draft.writing import Entry, listing
from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.sources.formats.text_file import TextFile

_PARSED_BYTES = 32 << 20
_ROWS = 300
_ARRAY_OF_ROWS = re.compile(r'"([^"\\]+)"\s*:\s*\[\s*([{\[])')
_OBJECT_OF_OBJECTS = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{')


def json_format(head: str, lines: list[str], *, named: str | None) -> str | None:
    """Return `json` or `jsonl`, or None if the text is neither. `named` is what the suffix says."""
    filled = [line for line in lines if line.strip()]
    if re.match(r"\s*\[", head):
        if filled[1:] and all(isinstance(_parsed(line), list) for line in filled[:2]):
            return "jsonl"
        return "json" if re.match(r'\s*\[\s*(\{|\[\s*["\d\[{-])', head) else None
    if not re.match(r'\s*\{\s*["}]', head):
        return None
    is_open = bool(filled) and filled[0].rstrip().endswith((",", "[", ":"))
    if filled[1:] and filled[1].startswith("{") and not (is_open and (named != "jsonl" or _parsed(head))):
        return "jsonl"
    first = _parsed(filled[0]) if filled and len(filled[0]) <= _PARSED_BYTES else None
    if not isinstance(first, dict):
        return "json"
    is_table = (
        _arrays(first, dict)
        or _is_split(first)
        or (named != "jsonl" and (_keyed_layout(first) or _arrays(first, list)))
    )
    is_one_chat = named == "jsonl" and any(map(is_chat, first.values()))
    return "json" if len(filled) == 1 and is_table and not is_one_chat else "jsonl"


def jsonl_options(lines: list[str]) -> list[Entry]:
    return [Entry("format", "jsonl"), *_columns([_parsed(line) for line in lines[:_ROWS] if line.strip()])]


def json_options(text: TextFile) -> tuple[list[Entry], list[str]]:
    """Return the source's entries from `format` on, and notes on what is left out."""
    entries, head = [Entry("format", "json")], text.head[text.start :]
    if not head.lstrip().startswith(b"{"):
        return [*entries, *_columns(_first_items(head.decode(errors="replace"), 0))], []
    content = (head + text.stream.read(max(_PARSED_BYTES - len(head), 0)))[:_PARSED_BYTES].decode(errors="replace")
    document = _parsed(content)
    is_cut = document is None and (len(head) > _PARSED_BYTES or bool(text.stream.read(1)))
    if document is None:
        at, rows, keys = _longest_array(content)
        layout = "objects by key" if _OBJECT_OF_OBJECTS.match(content) else None
    else:
        layout = None if _is_split(document) else _keyed_layout(document)
        arrays = _arrays(document, dict) or ({} if layout else _arrays(document, list))
        at = "data" if _is_split(document) else max(arrays, key=arrays.__getitem__, default=None)
        rows, keys = document.get(at, [])[:_ROWS], list(document)
    if at is None and layout:
        raise InputError(
            f"{text.path} holds {layout}, which is not read; save it as an array of rows, "
            'as pandas does with to_json(orient="records")'
        )
    if at is None:
        reach = f" in its first {format_size(_PARSED_BYTES)}; name it with `at` in a spec" if is_cut else ""
        raise InputError(f"{text.path} holds a JSON object, but no array of objects that could be the rows{reach}")
    columns = _columns(rows)
    if document and _is_split(document):
        columns = [Entry("columns", distinct(list(map(str, document["columns"]))))]
        keys.remove("columns")
    others = [key for key in keys if key != at]
    notes = [f"Left out: what the file holds beside {at!r}, under {listing(others)}."] if others else []
    if is_cut:
        notes.append(f"Only the first {format_size(_PARSED_BYTES)} were searched. Any key further on is left out too.")
    return [*entries, Entry("at", at), *columns], notes


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _arrays(document: dict[str, Any], kind: type) -> dict[str, int]:
    """Return the keys that hold arrays of objects, or of arrays, with their lengths."""
    arrays = {key: rows for key, rows in document.items() if isinstance(rows, list) and rows}
    return {key: len(rows) for key, rows in arrays.items() if isinstance(rows[0], kind)}


def _is_split(document: dict[str, Any]) -> bool:
    """Return whether a document has names under `columns` and arrays under `data`, as pandas' orient="split" has."""
    names = document.get("columns")
    return isinstance(names, list) and "data" in _arrays(document, list) and len(names) == len(document["data"][0])


def _keyed_layout(document: dict[str, Any]) -> str | None:
    """Describe a document that is a whole table, though it has no array of rows."""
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
    """Return the key and the first items of the rows, and the keys of all arrays, in a document too large to parse.

    The longest stretch before the next array is likely that of the rows.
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
    """Return the first items of the array that opens after `start`, as far as the text holds them whole."""
    items: list[Any] = []
    decoder, gap, at = json.JSONDecoder(), re.compile(r"[\s,]*"), content.find("[", start) + 1
    while len(items) < _ROWS:
        try:
            item, at = decoder.raw_decode(content, gap.match(content, at).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError):
            break
        items.append(item)
    return items


def _columns(rows: Sequence[Any]) -> list[Entry]:
    """Return names for the items of the rows, if most rows are arrays."""
    widths = Counter(len(row) for row in rows if isinstance(row, list) and row)
    if 2 * widths.total() <= len(rows):
        return []
    names = distinct([""] * widths.most_common(1)[0][0])
    return [Entry("columns", names, "the rows are arrays; name their items here")]
