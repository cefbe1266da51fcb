"""Where does each message lie in a chat's text? The chat is rendered once more, with a mark in each to show that.

A mark is a number, which survives whatever a template does to text. Its place counts only if the marked text, less the
marks, is exactly the chat's own.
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
_Mark = tuple[int, int]
"""The index of a message, and the number of one of its calls, or 0 for its content."""
_Spot = Callable[[str], int | None]
"""Says where in a content the mark goes, if anywhere."""


class Place(NamedTuple):
    """A place in the text that belongs to a message: the end of its content, or of the name in one of its calls."""

    at: int
    message: int
    is_call: bool = False
    is_at_end: bool = True
    """If not, more of the content may follow."""


class Marks:
    """Checks that a chat's text has every message and tool call, and finds their places."""

    def __init__(self, messages: list[Message], text: str, render: Render) -> None:
        self._messages, self._text, self._render = messages, text, render
        # The first digit does not come again, so that a mark cannot begin in the text before it.
        numbers = (f"9{number:o}" for number in itertools.count(0o3715026, 0o1234567))
        self._prefix = next(number for number in numbers if number not in text)
        self._pattern = re.compile(self._prefix + r"([0-9]{8})([0-9]{4})")
        self._spots: list[_Spot] = [_end] * len(messages)
        self._places, lost = self._find()
        if lost:  # The template may only have cut off their ends.
            for index, _ in lost:
                self._spots[index] = _first_word
            self._places, lost = self._find()
        for index, call in lost:
            what = f"tool call {call} of message {index + 1}" if call else f"message {index + 1}"
            raise BadChat(f"the template leaves out {what}, whose role is {messages[index]['role']!r}")

    def places(self) -> list[Place]:
        """Return the places in the order of the text. A message that shows nothing of its own has none."""
        if self._places is not None:
            return self._places
        # Some templates look at how a content ends, or whether there is any. Marks further in do not disturb those.
        self._spots = [_last_word if spot is _end else spot for spot in self._spots]
        places, lost = self._find()
        # An answer's last word may be in reasoning that the template drops.
        if places is None or any(call or self._messages[index]["role"] != ASSISTANT for index, call in lost):
            raise BadChat(f"{NOT_FOUND}: the template changes the messages in a way that cannot be followed")
        return places

    def _find(self) -> tuple[list[Place] | None, list[_Mark]]:
        """Return the places, or None if the marks have changed the text, and the marks that it lacks."""
        needed: list[_Mark] = []
        parts = self._pattern.split(self._render([self._marked(index, needed) for index in range(len(self._spots))]))
        gaps, found = parts[::3], zip(map(int, parts[1::3]), map(int, parts[2::3]), strict=True)
        places, seen = [], set()
        for at, (index, call) in zip(itertools.accumulate(map(len, gaps)), found, strict=False):
            if index < len(self._spots) and not (call and (index, call) in seen):  # A result may repeat a call's name.
                places.append(Place(at, index, call > 0, self._spots[index] is _end))
            seen.add((index, call))
        return places if "".join(gaps) == self._text else None, [mark for mark in needed if mark not in seen]

    def _marked(self, index: int, needed: list[_Mark]) -> Message:
        message = dict(self._messages[index])
        content, calls = message.get("content"), calls_of(message)
        is_blank_system = message["role"] == SYSTEM and not str(content).strip()

        def mark(call: int) -> str:
            if call or not (calls or is_blank_system):  # A template may drop the words that go with calls.
                needed.append((index, call))
            return f"{self._prefix}{index:08}{call:04}"

        if calls:
            message["tool_calls"] = [_marked_call(call, mark(number)) for number, call in enumerate(calls, 1)]
        if not isinstance(content, str):
            # Like an empty text, an empty result cannot take a mark and stay what it is.
            if content is not None and not (content in ([], {}) and self._spots[index] is _last_word):
                message["content"] = _marked_value(content, mark(0))
        elif content.strip() or not calls:
            at = self._spots[index](content)
            if at is None and content.strip() and message["role"] not in (ASSISTANT, SYSTEM):
                at = _end(content)
            if at is not None:
                message["content"] = content[:at] + mark(0) + content[at:]
        return message


def _end(content: str) -> int:
    return len(content.rstrip())


def _first_word(content: str) -> int:
    return next((found.end() for found in _TAG_OR_WORD.finditer(content) if found[1]), 0)


def _last_word(content: str) -> int | None:
    return max((found.end() for found in _TAG_OR_WORD.finditer(content) if found[1]), default=None)


def _marked_call(call: Message, mark: str) -> Message:
    name = function_of(call).get("name")
    return _marked_value(call, mark) if name is None else with_function(call, name=name + mark)


def _marked_value(value: Any, mark: str) -> Any:
    """Return JSON with a mark in its last text, or else its last key or item. A template may write only the keys."""
    if isinstance(value, dict) and value:
        if texts := [key for key, item in value.items() if isinstance(item, str) and key != "type"]:
            return value | {texts[-1]: value[texts[-1]] + mark}
        last = next(reversed(value))
        return {key + mark if key == last else key: item for key, item in value.items()}
    if isinstance(value, list) and value:
        return [*value[:-1], _marked_value(value[-1], mark)]
    return int(f"{value}{mark}") if type(value) is int and value else f"{value}{mark}"
