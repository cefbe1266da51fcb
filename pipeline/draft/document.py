"""The draft spec, and writing it as commented YAML."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill.schemas.errors import excerpt

_PLAIN = re.compile(r"[^\W\d][\w./*-]*( [\w./*-]+)*|/[\w./*-]+")
_COMMENT_COLUMN = 44
_MAX_LISTED = 5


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
    """A spec under construction: the entries of each section, and the comments above them."""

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
    """Whether the draft has splits. If not, a commented-out `splits` section is suggested."""
    chat_contents: dict[str, str] = field(default_factory=dict)
    """The features that hold the texts of chats, by "COLUMN: KEY", which is how a reject message names them."""

    def note(self, sentence: str, names: Sequence[str]) -> None:
        """Add a note with `names` in place of `{}`, unless there are none."""
        if names:
            self.notes.append(sentence.format(format_names(names)))

    def text(self) -> str:
        """Return the draft as YAML."""
        lines = [f"# {_escape(note)}" for note in (*self.notes, *self.warnings)]
        lines.append(f"name: {to_yaml(self.name)}")
        for section in ("source", "vocabularies", "steps", "features", "feature_lists", "splits", "checks"):
            entries = getattr(self, section)
            if entries:
                lines += ["", f"{'# ' * all(entry.hint for entry in entries)}{section}:", *map(_format_entry, entries)]
        fractions = [] if self.is_split else ["# splits: {fractions: {train: 0.9, validation: 0.1}}"]
        return "\n".join([*lines, "", *fractions, "# output: {shuffle: true}", ""])


def to_dict(entries: Iterable[Entry]) -> dict[Any, Any]:
    """Return a section's entries as a dict, without the commented-out hints."""
    return {entry.key: entry.value for entry in entries if not entry.hint}


def format_names(names: Sequence[str]) -> str:
    """Format names for a note: the first few, and how many more there are."""
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(excerpt(name) for name in names[:_MAX_LISTED]) + more


def unique_name(name: str, taken: set[str]) -> str:
    """Append underscores to a name until it is not in `taken`, ignoring case. Add it to `taken`, and return it."""
    while name.casefold() in taken:
        name += "_"
    taken.add(name.casefold())
    return name


def to_yaml(value: Any) -> str:
    """Format a value as YAML in flow style, on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{to_yaml(key)}: {to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_yaml, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value).replace("NaN", ".nan")
    if _PLAIN.fullmatch(value) and value.lower() not in ("true", "false", "null"):
        return value
    if '"' in value and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return _escape(json.dumps(value, ensure_ascii=False))


def _format_entry(entry: Entry) -> str:
    if entry.key is None:
        [(kind, options)] = entry.value.items()
        text = f"- {kind}: {to_yaml(options)}"
    else:
        text = f"{to_yaml(entry.key)}:" + ("" if entry.block else f" {to_yaml(entry.value)}")
    text = f"{'# ' * entry.hint}  {text}"
    text = f"{text:{_COMMENT_COLUMN - 2}}  # {_escape(entry.comment)}" if entry.comment else text
    items = entry.value.items() if entry.block else ()
    return "\n".join([text, *(f"    {to_yaml(key)}: {to_yaml(value)}" for key, value in items)])


def _escape(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\u{ord(c):04x}" if c <= "\uffff" else f"\\U{ord(c):08x}" for c in text)
