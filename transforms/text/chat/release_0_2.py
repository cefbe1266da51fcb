"""Find a chat's answers as release 0.2 did, so that its versions are served with the masks that they stored.

A chat is rendered again with a marker in place of each answer. If the template changes the answers, an answer is
instead what the template adds to the generation prompt before it.
"""

import contextlib
import os
import re
from collections.abc import Callable

from recordmill.transforms.text.chat.anchors import NOT_FOUND
from recordmill.transforms.text.chat.messages import BadChat, Message

Span = tuple[int, int]
_MARKER = "\ue000answer\ue001"


class AnswerFinder02:
    """Release 0.2's search for answers. `control` is a pattern for the tokenizer's special tokens."""

    def __init__(self, render: Callable[..., str], control: re.Pattern[str]) -> None:
        self._render, self._control = render, control

    def find(self, text: str, messages: list[Message]) -> list[Span]:
        """Return the span of each answer in the text."""
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = None
        with contextlib.suppress(BadChat):
            spans = answers and self._by_markers(text, messages, answers)
        return spans or [self._by_prompt(text, messages, index) for index in answers]

    def _by_markers(self, text: str, messages: list[Message], answers: list[int]) -> list[Span] | None:
        """Return the spans, or None unless replacing the markers by the answers yields exactly the text."""
        marked = list(messages)
        for index in answers:
            marked[index] = messages[index] | {"content": _MARKER}
        gaps = self._render(marked).split(_MARKER)
        if len(gaps) != len(answers) + 1 or not text.startswith(gaps[0]):
            return None
        closing = gaps[-1]
        if answers[-1] < len(messages) - 1:
            closing = self._render(marked[: answers[-1] + 1]).rpartition(_MARKER)[2]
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

    def _by_prompt(self, text: str, messages: list[Message], index: int) -> Span:
        """Return an answer's span, by rendering the chat up to its generation prompt and then through it."""
        try:
            before = self._render(messages[:index])
            prompt = self._render(messages[:index], prompt=True)
            through = self._render(messages[: index + 1])
        except BadChat as error:
            raise BadChat(f"{NOT_FOUND}, since for the first messages alone {error}") from None
        if prompt == before:
            raise BadChat(f"{NOT_FOUND}: the template changes the answers, and has no generation prompt")
        if not (text.startswith(through) and through.startswith(prompt) and through != prompt):
            raise BadChat(f"{NOT_FOUND}: the template changes or drops message {index + 1}")
        # White space after the turn's last token only separates it from the next turn.
        end = len(through.rstrip())
        ends_in_token = any(token.end() == end for token in self._control.finditer(through, len(prompt)))
        return len(prompt), end if ends_in_token else min(end + 1, len(through))
