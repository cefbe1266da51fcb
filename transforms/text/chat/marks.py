"""Where does each message lie in a chat's text? The chat is rendered once more, with a mark in each to show that.

A mark is a number, which survives whatever a template does to text. Its place counts only if the marked text, less the
marks, is exactly the chat's own.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from recordmill.transforms.text.chat.messages import ASSISTANT, BadChat, Message, calls_of, function_of, with_function

NOT_FOUND = "the answers cannot be found in the rendered text"
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|/\w+|(\w+)")

Render = Callable[[list[Message]], str]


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
        self._places = self._find(at_ends=True)

    def places(self) -> list[Place]:
        """Return the places in the order of the text. An answer that shows nothing of its own has none."""
        # Some templates look at how a content ends, or whether there is any. Marks further in do not disturb those.
        places = self._places or self._find(at_ends=False)
        if places is None:
            raise BadChat(f"{NOT_FOUND}: the template changes the messages in a way that cannot be followed")
        return places

    def _find(self, *, at_ends: bool) -> list[Place] | None:
        wanted: list[tuple[int, int]] = []
        marked = [self._marked(index, at_ends, wanted) for index in range(len(self._messages))]
        parts = self._pattern.split(self._render(marked))
        gaps, found = parts[::3], list(zip(map(int, parts[1::3]), map(int, parts[2::3]), strict=True))
        self._check_presence(wanted, set(found), at_ends)
        if "".join(gaps) != self._text:
            return None
        places, seen = [], set()
        for at, (message, call) in zip(itertools.accumulate(map(len, gaps)), found, strict=False):
            if not call or (message, call) not in seen:  # A tool's result may repeat the name.
                places.append(Place(at, message, call > 0, at_ends))
            seen.add((message, call))
        return places

    def _check_presence(self, wanted: list[tuple[int, int]], found: set[tuple[int, int]], at_ends: bool) -> None:
        for index, call in wanted:
            message = self._messages[index]
            # A template may drop an answer's reasoning, and the words that go with its calls.
            is_optional = not call and (calls_of(message) or (message["role"] == ASSISTANT and not at_ends))
            if (index, call) not in found and not is_optional:
                what = f"tool call {call} of message {index + 1}" if call else f"message {index + 1}"
                raise BadChat(f"the template leaves out {what}, whose role is {message['role']!r}")

    def _marked(self, index: int, at_ends: bool, wanted: list[tuple[int, int]]) -> Message:
        def mark(call: int) -> str:
            wanted.append((index, call))
            return f"{self._prefix}{index:08}{call:04}"

        message = dict(self._messages[index])
        content, calls = message.get("content"), calls_of(message)
        if calls:
            message["tool_calls"] = [_marked_call(call, mark(number)) for number, call in enumerate(calls, 1)]
        if not isinstance(content, str):
            if content is not None:
                message["content"] = _marked_value(content, mark(0))
        elif at_ends and (content.strip() or not calls):
            at = len(content.rstrip())
            message["content"] = content[:at] + mark(0) + content[at:]
        elif content.strip():
            ends = [found.end() for found in _TAG_OR_WORD.finditer(content) if found[1]]
            if ends or message["role"] != ASSISTANT:
                at = ends[-1] if ends else len(content.rstrip())
                message["content"] = content[:at] + mark(0) + content[at:]
        return message


def _marked_call(call: Message, mark: str) -> Message:
    name = function_of(call).get("name")
    return _marked_value(call, mark) if name is None else with_function(call, name=name + mark)


def _marked_value(value: Any, mark: str) -> Any:
    """Return JSON with a mark in its last key, or else in its last item."""
    if isinstance(value, dict) and value:
        last = next(reversed(value))
        return {key + mark if key == last else key: item for key, item in value.items()}
    if isinstance(value, list) and value:
        return [*value[:-1], _marked_value(value[-1], mark)]
    return int(f"{value}{mark}") if type(value) is int and value else f"{value}{mark}"
