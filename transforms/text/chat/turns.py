"""Chats are rendered here, and the assistant's turns are found in their text, with no help from the template.

A chat is rendered once more with a marker in place of each answer. That shows what the template writes around the
answers, and so where they are. A template may also write an answer in some other way, as for tool calls or reasoning.
A turn is then what the template adds to the prompt that asks for it.
"""

import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from recordmill.transforms.text.chat.sandbox import BadChat, ChatTemplate, Message

Span = tuple[int, int]
BASE_LIMIT, LIMIT_FACTOR = 1 << 16, 8
"""A chat may become this many characters, and so many more for each character of its messages."""
_MESSAGE_SIZE = 32
"""What a message counts for besides its text."""
_MARKER = "\ue000answer\ue001"
_NOT_FOUND = "the assistant's turns cannot be found in the rendered text"
_kept = threading.local()


@dataclass(frozen=True)
class Rendering:
    """This is all that a helper process needs to render chats."""

    source: str
    variables: Mapping[str, str]
    control_pattern: str
    """A regular expression for the tokenizer's special tokens."""
    finds_turns: bool


@dataclass(frozen=True)
class Rendered:
    texts: list[str]
    turns: list[tuple[int, int, int]]
    """For each turn of the assistant: its row, and the bytes of that row's text at which it starts and ends."""
    problems: dict[int, str]
    """Why some rows have no text."""


def render_chats(chats: pa.Array, rendering: Rendering) -> Rendered:
    """Render each list of messages. A missing one gives empty text."""
    if getattr(_kept, "rendering", None) != rendering:
        _kept.renderer = _Renderer(rendering)
        _kept.rendering = rendering
    found = Rendered([], [], {})
    for row, messages in enumerate(chats.to_pylist()):
        try:
            text, spans = ("", []) if messages is None else _kept.renderer.render(messages)
        except BadChat as error:
            text, spans, found.problems[row] = "", [], str(error)
        found.texts.append(text)
        found.turns.extend((row, start, end) for start, end in _in_bytes(text, spans))
    return found


class _Renderer:
    def __init__(self, rendering: Rendering) -> None:
        self._template = ChatTemplate(rendering.source, rendering.variables)
        self._control, self._finds_turns = re.compile(rendering.control_pattern), rendering.finds_turns

    def render(self, given: list[Message | None]) -> tuple[str, list[Span]]:
        messages = _checked(given)
        size = sum(len(str(value)) for message in messages for value in message.values())
        limit = BASE_LIMIT + LIMIT_FACTOR * (size + _MESSAGE_SIZE * len(messages))
        text = self._template.render(messages, limit)
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not self._finds_turns or not answers:
            return text, []
        try:
            spans = self._by_markers(text, messages, answers, limit)
        except BadChat:
            spans = None
        return text, spans or [self._by_prompt(text, messages, index, limit) for index in answers]

    def _by_markers(self, text: str, messages: list[Message], answers: list[int], limit: int) -> list[Span] | None:
        """Return the turns, or None unless the text is just the marked text with the answers put in."""
        marked = list(messages)
        for index in answers:
            marked[index] = messages[index] | {"content": _MARKER}
        gaps = self._template.render(marked, limit).split(_MARKER)
        if len(gaps) != len(answers) + 1 or not text.startswith(gaps[0]):
            return None
        closing = gaps[-1]
        if answers[-1] < len(messages) - 1:
            closing = self._template.render(marked[: answers[-1] + 1], limit).rpartition(_MARKER)[2]
        spans, at = [], len(gaps[0])
        for index, gap in zip(answers, gaps[1:], strict=True):
            if messages[index].keys() & {"tool_calls", "function_call", "reasoning_content", "thinking"}:
                return None
            content = messages[index].get("content", "")
            forms = (content, content.strip(), content.lstrip(), content.rstrip(), content.lstrip("\n"))
            written = next((form for form in forms if text.startswith(form + gap, at)), None)
            if written is None:
                return None
            spans.append((at, at + len(written) + self._ending_size(gap, closing)))
            at += len(written) + len(gap)
        return spans if at == len(text) else None

    def _ending_size(self, gap: str, closing: str) -> int:
        """Return how much of the text after an answer ends its turn. `closing` is what follows a chat's last answer."""
        shared = os.path.commonprefix([gap, closing])  # noqa: RUF071
        if token := self._control.search(shared):
            return token.end()
        # A template may add a token at the end of the whole chat, which the earlier turns then lack.
        words = self._control.split(closing, 1)[0].rstrip()
        if words and gap.startswith(words):
            return len(words)
        return int(gap[:1].isspace())

    def _by_prompt(self, text: str, messages: list[Message], index: int, limit: int) -> Span:
        try:
            before = self._template.render(messages[:index], limit)
            prompt = self._template.render(messages[:index], limit, prompt=True)
            through = self._template.render(messages[: index + 1], limit)
        except BadChat as error:
            raise BadChat(f"{_NOT_FOUND}, since for the first messages alone {error}") from None
        if prompt == before:
            raise BadChat(f"{_NOT_FOUND}: the template changes the answers, and has no generation prompt")
        if not (text.startswith(through) and through.startswith(prompt) and through != prompt):
            raise BadChat(f"{_NOT_FOUND}: the template changes or drops message {index + 1}")
        # Spaces after the turn's last token only part it from the next turn.
        end = len(through.rstrip())
        ends_in_token = any(token.end() == end for token in self._control.finditer(through, len(prompt)))
        return len(prompt), end if ends_in_token else min(end + 1, len(through))


def _checked(given: list[Message | None]) -> list[Message]:
    if not given:
        raise BadChat("the chat has no messages")
    messages = [_without_nulls(message or {}) for message in given]
    for number, message in enumerate(messages, 1):
        if "role" not in message:
            raise BadChat(f"message {number} has no role")
        if "content" not in message and "tool_calls" not in message:
            raise BadChat(f"message {number} has no content")
    return messages


def _without_nulls(value: Any) -> Any:
    """In a column, every object has the fields of all the others. A template must see only its own."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _in_bytes(text: str, spans: list[Span]) -> list[Span]:
    """Turn ascending spans of characters into spans of UTF-8."""
    if text.isascii():
        return spans
    found, done, size = [], 0, 0
    for start, end in spans:
        first = size + len(text[done:start].encode())
        done, size = end, first + len(text[start:end].encode())
        found.append((first, size))
    return found
