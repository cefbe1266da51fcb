"""Find the text and the answers of all the chats that have the same roles, without their contents.

`placeholders.py` shows that the text does not depend on the contents, and `FixedAnswerFinder` that the answers do not.
`assembly.py` then builds such chats without running the template.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recordmill.transforms.text.chat.anchors import Anchor
from recordmill.transforms.text.chat.answers import AnswerFinder
from recordmill.transforms.text.chat.messages import SYSTEM, Message
from recordmill.transforms.text.chat.placeholders import PLACEHOLDER, PlaceholderSandbox, require
from recordmill.transforms.text.chat.probes import BEFORE, AnswerPrefix, AnswerSuffix, TemplateProbe, prefill_chat
from recordmill.transforms.text.chat.release_0_2 import Span
from recordmill.transforms.text.chat.sandbox import ChatTemplate


@dataclass(frozen=True)
class FixedLayout:
    """What a template writes around the contents of a chat, and which parts of the text are trained."""

    gaps: list[str]
    """The text before each content, and after the last."""
    edges: list[tuple[int, int]]
    """The start and then the end of each trained span, as the number of contents and of other bytes before it."""
    excluded: frozenset[str]
    """Regular expressions in Arrow's syntax. The layout holds for a chat unless a content matches one."""

    @classmethod
    def of(cls, text: str, spans: list[Span], excluded: frozenset[str]) -> "FixedLayout":
        """Return the layout of a text with placeholders."""
        before = [PLACEHOLDER.subn("", text[:edge]) for span in spans for edge in span]
        return cls(PLACEHOLDER.split(text), [(count, len(rest.encode())) for rest, count in before], excluded)


class PlaceholderTemplate(ChatTemplate):
    """A template for chats with placeholders. It raises `DependsOnContent` if it would look into one."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.sandbox = PlaceholderSandbox()
        super().__init__(source, variables, self.sandbox)


class FixedAnswerFinder(AnswerFinder):
    """A search in a text with placeholders. It raises `DependsOnContent` if a step could read a content."""

    def __init__(self, text: str, messages: list[Message], probe: TemplateProbe, template: PlaceholderTemplate) -> None:
        super().__init__(text, messages, probe)
        self._template = template
        require(probe.answer_suffix)

    def _after_prefill(self, prefix: AnswerPrefix, at: int, limit: int) -> int:
        rest, first, prefills = self._text[at : limit - 1], self._messages[0], [prefix.prefill]
        if first["role"] == SYSTEM:
            prompt = self._template.render(prefill_chat(first["content"]), None, prompt=True)
            require(not PLACEHOLDER.search(prompt.rpartition(BEFORE)[2]))
            if prefill := self._probe.prefill_under(first["content"], prefix.headers[0]):
                require(self._probe.delimiter.match(rest) or not rest.startswith(prefill))
                prefills.append(prefill)
        for prefill in prefills:
            if prefill.startswith(rest) and prefill != rest:
                self._template.sandbox.exclude_text(prefill[len(rest)], at_start=True)
        return super()._after_prefill(prefix, at, limit)

    def _end_of_content(self, anchor: Anchor, limit: int, suffix: AnswerSuffix) -> int | None:
        require(suffix.shared.strip())
        return super()._end_of_content(anchor, limit, suffix)

    def _after(self, words: str, at: int, limit: int) -> int | None:
        end = super()._after(words, at, limit)
        require(end is not None and not PLACEHOLDER.search(self._text, at, end))
        if not words[:1].strip():  # The search starts before any white space that ends a content.
            self._template.sandbox.exclude_padded()
        return end

    def _after_next_token(self, at: int, limit: int) -> int | None:
        require(not PLACEHOLDER.search(self._text, at))
        return super()._after_next_token(at, limit)
