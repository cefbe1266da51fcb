"""Locate each message in a rendered chat, by rendering the chat again with a marker in each message.

A marker is a number, which survives whatever a template does to text. Its offset is trusted only if removing the
markers from the marked text leaves exactly the chat's own text.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from recordmill.transforms.text.chat.messages import (
    ASSISTANT,
    SYSTEM,
    BadChat,
    Message,
    calls_of,
    function_of,
    with_function,
)

NOT_FOUND = "the answers cannot be found in the rendered text"
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|/\w+|(\w+)")

Render = Callable[[list[Message]], str]
_Marker = tuple[int, int]
"""The index of a message, and the number of one of its tool calls (from 1), or 0 for its content."""
_Placement = Callable[[str], int | None]
"""A function that returns the offset in a content at which to insert the marker, or None for no marker."""


class Anchor(NamedTuple):
    """An offset in the text that belongs to a message: the end of its content, or of the name in one of its calls."""

    at: int
    message: int
    is_call: bool = False
    is_at_end: bool = True
    """Whether the content ends here. If not, more may follow."""


class MessageLocator:
    """The anchors of a chat's messages. Raises `BadChat` if the text lacks a message or a tool call."""

    def __init__(self, messages: list[Message], text: str, render: Render) -> None:
        self._messages, self._text, self._render = messages, text, render
        # The leading 9 occurs nowhere else in the prefix, so a marker cannot begin in the text before it.
        numbers = (f"9{number:o}" for number in itertools.count(0o3715026, 0o1234567))
        self._prefix = next(number for number in numbers if number not in text)
        self._pattern = re.compile(self._prefix + r"([0-9]{8})([0-9]{4})")
        self._placements: list[_Placement] = [_after_content] * len(messages)
        self._anchors, lost = self._find()
        if lost:  # The template may have cut off only their ends.
            for index, _ in lost:
                self._placements[index] = _after_first_word
            self._anchors, lost = self._find()
        if lost:
            index, call = lost[0]
            what = f"tool call {call} of message {index + 1}" if call else f"message {index + 1}"
            raise BadChat(f"the template leaves out {what}, whose role is {messages[index]['role']!r}")

    def anchors(self) -> list[Anchor]:
        """Return the anchors in the order of the text. A message of which nothing appears there has none."""
        if self._anchors is not None:
            return self._anchors
        # Some templates test how a content ends, or whether it is empty. Markers further inside do not affect that.
        self._placements = [_after_last_word if each is _after_content else each for each in self._placements]
        anchors, lost = self._find()
        # An answer's last word may be in reasoning that the template drops.
        if anchors is None or any(call or self._messages[index]["role"] != ASSISTANT for index, call in lost):
            raise BadChat(f"{NOT_FOUND}: the template changes the messages in a way that cannot be followed")
        return anchors

    def _find(self) -> tuple[list[Anchor] | None, list[_Marker]]:
        """Render the marked chat. Return the anchors, or None if the markers changed the text, and the lost markers."""
        needed: list[_Marker] = []
        marked = [self._mark_message(index, needed) for index in range(len(self._messages))]
        fields = self._pattern.split(self._render(marked))
        gaps, found = fields[::3], zip(map(int, fields[1::3]), map(int, fields[2::3]), strict=True)
        anchors, seen = [], set()
        for at, (index, call) in zip(itertools.accumulate(map(len, gaps)), found, strict=False):
            is_repeat = call and (index, call) in seen  # A tool's result may repeat the call's name.
            if index < len(marked) and not is_repeat:
                anchors.append(Anchor(at, index, call > 0, self._placements[index] is _after_content))
            seen.add((index, call))
        return anchors if "".join(gaps) == self._text else None, [marker for marker in needed if marker not in seen]

    def _mark_message(self, index: int, needed: list[_Marker]) -> Message:
        """Return a copy of a message with its markers. Those that must appear in the text are added to `needed`."""
        message = dict(self._messages[index])
        content, calls = message.get("content"), calls_of(message)
        is_blank_system = message["role"] == SYSTEM and not str(content).strip()

        def marker(call: int) -> str:
            if call or not (calls or is_blank_system):  # A template may drop the text that accompanies calls.
                needed.append((index, call))
            return f"{self._prefix}{index:08}{call:04}"

        if calls:
            message["tool_calls"] = [_mark_call(call, marker(number)) for number, call in enumerate(calls, 1)]
        if not isinstance(content, str):
            # Like an empty text, an empty result would no longer be empty with a marker.
            if content is not None and not (content in ([], {}) and self._placements[index] is _after_last_word):
                message["content"] = _mark_value(content, marker(0))
        elif content.strip() or not calls:
            at = self._placements[index](content)
            if at is None and content.strip() and message["role"] not in (ASSISTANT, SYSTEM):
                at = _after_content(content)
            if at is not None:
                message["content"] = content[:at] + marker(0) + content[at:]
        return message


def _after_content(content: str) -> int:
    return len(content.rstrip())


def _after_first_word(content: str) -> int:
    return next((found.end() for found in _TAG_OR_WORD.finditer(content) if found[1]), 0)


def _after_last_word(content: str) -> int | None:
    return max((found.end() for found in _TAG_OR_WORD.finditer(content) if found[1]), default=None)


def _mark_call(call: Message, marker: str) -> Message:
    name = function_of(call).get("name")
    return _mark_value(call, marker) if name is None else with_function(call, name=name + marker)


def _mark_value(value: Any, marker: str) -> Any:
    """Add a marker to a JSON value's last string, or else its last key or item. A template may write only the keys."""
    if isinstance(value, dict) and value:
        if texts := [key for key, item in value.items() if isinstance(item, str) and key != "type"]:
            return value | {texts[-1]: value[texts[-1]] + marker}
        last = next(reversed(value))
        return {key + marker if key == last else key: item for key, item in value.items()}
    if isinstance(value, list) and value:
        return [*value[:-1], _mark_value(value[-1], marker)]
    return int(f"{value}{marker}") if type(value) is int and value else f"{value}{marker}"
