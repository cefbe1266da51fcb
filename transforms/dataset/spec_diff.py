"""The differences between the specs that two versions store."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.parser import parse_document
from recordmill.schemas.urls import without_secret_paths
from recordmill.transforms.dataset.baseline import SPEC
from recordmill.transforms.storage import storage

SpecChange = dict[str, Any]
"""A `key` such as `steps[1].filter`, with its `old` value unless it was added, and its `new` one unless removed."""
_MAX_LINES, _MAX_WIDTH = 40, 200


def spec_changes(old_folder: str, new_folder: str) -> list[SpecChange] | None:
    """Return how the specs of two versions differ, or None if either is missing or damaged."""
    old, new = _read_spec(old_folder), _read_spec(new_folder)
    return None if old is None or new is None else list(_compare(old, new, ""))


def describe_spec_changes(changes: Sequence[SpecChange] | None) -> list[str]:
    """Return a line for each of the first changes."""
    if changes is None:
        return [f"cannot be compared, because a version's {SPEC} is missing or damaged"]
    more = len(changes) - _MAX_LINES
    return [*map(_describe, changes[:_MAX_LINES]), *([f"and {more:,} more, which --json lists"] if more > 0 else [])]


def _read_spec(folder: str) -> dict[str, Any] | None:
    """Return a stored spec as JSON data, or None. It is not validated, since another release may have written it."""
    path = storage.join(folder, SPEC)
    try:
        data, _ = parse_document(storage.read_if_present(path) or b"", path, folder)
    except SpecError:
        return None
    if not isinstance(data, dict) or not isinstance(data.get("variables", {}), dict):
        return None
    data = without_secret_paths(data)  # Releases before 0.3.0 stored them.
    # NaN becomes a string, which is valid JSON and equals itself.
    return json.loads(json.dumps(data, default=repr), parse_constant=str)


def _compare(old: Any, new: Any, key: str) -> Iterator[SpecChange]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from _compare_mappings(old, new, key)
    elif isinstance(old, list) and isinstance(new, list):
        yield from _compare_lists(old, new, key)
    elif old != new:
        yield {"key": key, "old": old, "new": new}


def _compare_mappings(old: dict[str, Any], new: dict[str, Any], key: str) -> Iterator[SpecChange]:
    for name in new | old:
        inner = f"{key}.{name}" if key else name
        if name not in old:
            yield {"key": inner, "new": new[name]}
        elif name not in new:
            yield {"key": inner, "old": old[name]}
        else:
            yield from _compare(old[name], new[name], inner)
    # The order matters in a `derive`, for example.
    before, after = [name for name in old if name in new], [name for name in new if name in old]
    if before != after:
        yield {"key": f"order of {key or 'the keys'}", "old": before, "new": after}


def _compare_lists(old: list[Any], new: list[Any], key: str) -> Iterator[SpecChange]:
    """Align two lists, so that a new step does not make the later ones differ. A removed item has its old index."""
    matcher = SequenceMatcher(None, list(map(json.dumps, old)), list(map(json.dumps, new)))
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        unmatched = list(range(old_start, old_end))
        for index in range(new_start, new_end):
            match = next((each for each in unmatched if _kind(old[each]) == _kind(new[index])), None)
            if match is None:
                yield {"key": f"{key}[{index}]", "new": new[index]}
            else:
                unmatched.remove(match)
                yield from _compare(old[match], new[index], f"{key}[{index}]")
        yield from ({"key": f"{key}[{index}]", "old": old[index]} for index in unmatched)


def _kind(item: Any) -> str | None:
    """Return the key of a step, such as `filter`, or None for a plain value."""
    return next(iter(item), None) if isinstance(item, dict) else None


def _describe(change: SpecChange) -> str:
    old, new = (json.dumps(change.get(side), ensure_ascii=False) for side in ("old", "new"))
    if "old" not in change:
        return f"{change['key']}: added {_shorten(new)}"
    if "new" not in change:
        return f"{change['key']}: removed {_shorten(old)}"
    return f"{change['key']}: {old} -> {new}"


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_WIDTH else f"{text[: _MAX_WIDTH - 3]}..."
