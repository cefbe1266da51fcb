"""A batch of chats becomes texts here, each with the spans that are trained. This runs in a helper process."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.rows.written import as_written
from recordmill.transforms.text.chat.answers import AnswerFinder
from recordmill.transforms.text.chat.limits import limited
from recordmill.transforms.text.chat.marks import Marks, Render
from recordmill.transforms.text.chat.messages import (
    ASSISTANT,
    USER,
    BadChat,
    Message,
    calls_of,
    messages_of,
    texts_in,
    tools_of,
)
from recordmill.transforms.text.chat.probes import Probes
from recordmill.transforms.text.chat.sandbox import ChatTemplate, Runaway
from recordmill.transforms.text.chat.second_release import Span, Turns

_MESSAGE_SIZE = 32
"""What a message counts for besides its text."""
_MOST_RUNAWAYS = 8
"""So many chats in a row that pass a limit show that the template is at fault, and that trying the rest is futile."""


@dataclass(frozen=True)
class Rendering:
    """This is all that a helper process needs to render chats."""

    template: str
    tool_template: str | None
    """The template for a chat with tools, if the model has one of its own for those."""
    variables: Mapping[str, Any]
    control_pattern: str
    """A regular expression for the tokenizer's special tokens."""
    forbidden_pattern: str | None = None
    """One for the tokens that no message may spell."""
    text_options: VocabularyOptions | None = None
    """The options that change the contents, if any do."""
    loss_on: Literal["assistant", "last"] | None = None
    needs_answer: bool = True
    generation_prompt: bool = False
    end_token: str = ""
    """A token to end each text with, unless the template does."""
    lenient: bool = False
    """Whether it serves a version from before 0.3.0, which gave the template the messages as they were."""


@dataclass(frozen=True)
class Rendered:
    texts: list[str] = field(default_factory=list)
    trained: list[tuple[int, int, int]] = field(default_factory=list)
    """For each span that is trained: its row, and the bytes of that row's text at which it starts and ends."""
    problems: dict[Reason, dict[int, str]] = field(default_factory=dict)
    """Why some rows have no text."""


class _SpecialToken(BadChat):
    pass


def render_chats(parts: Sequence[pa.Array], tools: pa.Array, rendering: Rendering) -> Rendered:
    """Render each row's chat, whose `parts` are all its messages or a prompt and a completion.

    A row that lacks one gives empty text.
    """
    renderer, found, runaways = _renderer(rendering), Rendered(), 0
    rows = zip(tools.to_pylist(), *(part.to_pylist() for part in parts), strict=True)
    for row, (given_tools, *given) in enumerate(rows):
        try:
            text, spans = ("", []) if None in given else renderer.render(given, given_tools)
            runaways = 0
        except BadChat as error:
            if isinstance(error, Runaway) and (runaways := runaways + 1) == _MOST_RUNAWAYS:
                raise SpecError(f"{error}, as for the {runaways - 1} chats before it") from None
            reason = Reason.SPECIAL_TOKEN if isinstance(error, _SpecialToken) else Reason.BAD_CHAT
            text, spans, found.problems.setdefault(reason, {})[row] = "", [], str(error)
        found.texts.append(text)
        found.trained.extend((row, start, end) for start, end in _in_bytes(text, spans))
    return found


_kept: list["Renderer"] = []


def _renderer(rendering: Rendering) -> "Renderer":
    """Return the renderer for some settings. The last few are kept, since a spec may have several steps."""
    renderer = next((each for each in _kept if each.rendering == rendering), None)
    if renderer is None:
        with limited(len(rendering.template) + len(rendering.tool_template or "")):
            renderer = Renderer(rendering)
        _kept[:] = [renderer, *_kept[:7]]
    return renderer


class Renderer:
    def __init__(self, rendering: Rendering) -> None:
        self.rendering = rendering
        self._plain = self._for_tools = ChatTemplate(rendering.template, rendering.variables)
        if rendering.tool_template is not None:
            self._for_tools = ChatTemplate(rendering.tool_template, rendering.variables)
        self._control = control = re.compile(rendering.control_pattern)
        self._probes = functools.cache(lambda template, has_tools: Probes(template, control, has_tools))
        self._forbidden = re.compile(rendering.forbidden_pattern) if rendering.forbidden_pattern else None
        with contextlib.suppress(BadChat):  # This refuses a template that needs a date before any row is read.
            self._plain.render([{"role": USER, "content": "Text"}], None)

    def render(self, given: list[Any], given_tools: Any) -> tuple[str, list[Span]]:
        """Return a chat's text, and the spans of it that are trained."""
        rendering = self.rendering
        try:
            parts = [messages_of(as_written(part), respelled=not rendering.lenient) for part in given]
            messages, tools = [message for part in parts for message in part], tools_of(as_written(given_tools))
            size = len(json.dumps([messages, tools], ensure_ascii=False, default=str)) + _MESSAGE_SIZE * len(messages)
        except RecursionError:
            raise BadChat("the chat's values are nested too deeply") from None
        if not messages:
            raise BadChat("the chat has no messages")
        if rendering.text_options:
            _prepare_contents(messages, rendering.text_options)
        with limited(size):
            if rendering.lenient:
                return self._render_as_second_release(messages, size)
            text, spans = self._render(messages, tools, size, first_trained=len(messages) - len(parts[-1]))
        if rendering.end_token and not text.rstrip().endswith(rendering.end_token):
            if spans and spans[-1][1] == len(text):  # The answer gets a stop token, where the template gave it none.
                spans[-1] = spans[-1][0], len(text) + len(rendering.end_token)
            text += rendering.end_token
        return text, spans

    def _render(self, messages: list[Message], tools: Any, size: int, first_trained: int) -> tuple[str, list[Span]]:
        rendering = self.rendering
        template = self._for_tools if tools is not None or any(map(calls_of, messages)) else self._plain
        probes = self._probes(template, bool(tools))
        render = functools.partial(template.render, tools=tools, size=size, prompt=rendering.generation_prompt)
        messages = probes.with_fitting_arguments(messages)
        self._check_tokens(messages, tools)
        try:
            text = render(messages)
        except BadChat as error:
            messages, text = _with_empty_contents(messages, probes.no_content, render, error)
        marks = Marks(messages, text, render)
        if not (trained := self._trained(messages, first_trained)):
            return text, []
        answers = AnswerFinder(text, messages, probes).answers(marks.places())
        return text, [(answer.start, answer.end) for answer in answers if answer.message in trained]

    def _render_as_second_release(self, messages: list[Message], size: int) -> tuple[str, list[Span]]:
        self._check_tokens(messages, None)
        text = (render := functools.partial(self._plain.render, tools=None, size=size))(messages)
        return text, Turns(render, self._control).find(text, messages) if self.rendering.loss_on else []

    def _trained(self, messages: list[Message], first: int) -> set[int]:
        """Return the indices of the messages that are trained, none of which comes before the `first`."""
        rendering = self.rendering
        if rendering.loss_on is None:
            return set()
        answers = [index for index in range(first, len(messages)) if messages[index]["role"] == ASSISTANT]
        chosen = answers[-1:] if rendering.loss_on == "last" else answers
        trained = {index for index in chosen if messages[index].get("weight") not in (0, "0")}
        if not trained and rendering.needs_answer:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages[first:])) or "none"
            cause = "its weight is 0" if answers else f"the roles are {excerpt(roles)}"
            raise BadChat(f"the {'completion' if first else 'chat'} has no answer to train: {cause}")
        return trained

    def _check_tokens(self, messages: list[Message], tools: Any) -> None:
        if self._forbidden and (token := self._forbidden.search("\0".join(texts_in([messages, tools])))):
            raise _SpecialToken(
                f"a message holds the special token {excerpt(token[0])}; give the vocabulary `special_in_text: "
                "special` to read it as that token, since a chat cannot keep it `plain`"
            )


def _with_empty_contents(
    messages: list[Message], content: str | None, render: Render, error: BadChat
) -> tuple[list[Message], str]:
    """Try again with a `content` beside bare tool calls, since some templates fail unless it is "" or null."""
    filled = [each | {"content": content} if calls_of(each) and not each.get("content") else each for each in messages]
    if filled != messages and not isinstance(error, Runaway):
        with contextlib.suppress(BadChat):
            return filled, render(filled)
    raise error


def _prepare_contents(messages: list[Message], options: VocabularyOptions) -> None:
    from recordmill.transforms.text.splitters import prepare  # This imports Numba, which most helpers can do without.

    with_text = [message for message in messages if isinstance(message.get("content"), str)]
    try:
        contents = pa.array([message["content"] for message in with_text], pa.large_string())
    except UnicodeError:
        raise BadChat("a message holds half of a surrogate pair, which is no character") from None
    for message, content in zip(with_text, prepare(contents, options).to_pylist(), strict=True):
        message["content"] = content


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
