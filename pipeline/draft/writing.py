"""A draft as commented YAML."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill.schemas.errors import excerpt

_PLAIN = re.compile(r"[^\W\d][\w./*-]*( [\w./*-]+)*|/[\w./*-]+")
_COMMENT_COLUMN = 44
_LISTED = 5


@dataclass(frozen=True)
class Entry:
    """One line of a section: `key: value` or, without a key, a list item."""

    key: str | None
    value: Any
    comment: str = ""
    hint: bool = False
    """Whether the line is commented out, as a suggestion."""
    block: bool = False
    """Whether the value is a mapping with a line for each key."""


@dataclass
class Draft:
    name: str
    source: list[Entry]
    notes: list[str] = field(default_factory=list)
    """Comments at the top."""
    warnings: list[str] = field(default_factory=list)
    """Comments at the top that the user must not miss."""
    vocabularies: list[Entry] = field(default_factory=list)
    steps: list[Entry] = field(default_factory=list)
    features: list[Entry] = field(default_factory=list)
    feature_lists: list[Entry] = field(default_factory=list)
    splits: list[Entry] = field(default_factory=list)
    checks: list[Entry] = field(default_factory=list)
    is_split: bool = False
    chat_contents: dict[str, str] = field(default_factory=dict)
    """The features that hold the texts of chats, by their column and key as a reject names them."""

    def note(self, sentence: str, names: Sequence[str]) -> None:
        """Add a note that lists some names in place of `{}`, if there are any."""
        if names:
            self.notes.append(sentence.format(listing(names)))

    def text(self) -> str:
        lines = [f"# {_escaped(note)}" for note in (*self.notes, *self.warnings)]
        lines.append(f"name: {flow(self.name)}")
        for section in ("source", "vocabularies", "steps", "features", "feature_lists", "splits", "checks"):
            entries = getattr(self, section)
            if entries:
                lines += ["", f"{'# ' * all(entry.hint for entry in entries)}{section}:", *map(_line, entries)]
        fractions = [] if self.is_split else ["# splits: {fractions: {train: 0.9, validation: 0.1}}"]
        return "\n".join([*lines, "", *fractions, "# output: {shuffle: true}", ""])


def settings(entries: Iterable[Entry]) -> dict[Any, Any]:
    """What a section says, without its hints."""
    return {entry.key: entry.value for entry in entries if not entry.hint}


def listing(names: Sequence[str]) -> str:
    """Some names for a note: the first few, and how many more there are."""
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(excerpt(name) for name in names[:_LISTED]) + more


def unused(name: str, taken: set[str]) -> str:
    """A name that is not yet taken in any letter case, and from now on is."""
    while name.casefold() in taken:
        name += "_"
    taken.add(name.casefold())
    return name


def flow(value: Any) -> str:
    """A value as YAML on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value).replace("NaN", ".nan")
    if _PLAIN.fullmatch(value) and value.lower() not in ("true", "false", "null"):
        return value
    if '"' in value and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return _escaped(json.dumps(value, ensure_ascii=False))


def _line(entry: Entry) -> str:
    if entry.key is None:
        [(kind, options)] = entry.value.items()
        text = f"- {kind}: {flow(options)}"
    else:
        text = f"{flow(entry.key)}:" + ("" if entry.block else f" {flow(entry.value)}")
    text = f"{'# ' * entry.hint}  {text}"
    text = f"{text:{_COMMENT_COLUMN - 2}}  # {_escaped(entry.comment)}" if entry.comment else text
    items = entry.value.items() if entry.block else ()
    return "\n".join([text, *(f"    {flow(key)}: {flow(value)}" for key, value in items)])


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\u{ord(c):04x}" if c <= "\uffff" else f"\\U{ord(c):08x}" for c in text)
