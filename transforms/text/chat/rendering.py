"""Render a batch of chats to texts, each with the spans that are trained. The work runs in a helper process."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import pyarrow as pa

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.rows.raw_json import restore_raw_json
from recordmill.transforms.runtime.offload import HelperDied, call_in_helper
from recordmill.transforms.text.chat.anchors import MessageLocator, Render
from recordmill.transforms.text.chat.answers import AnswerFinder
from recordmill.transforms.text.chat.fixed_layouts import FixedAnswerFinder, FixedLayout, PlaceholderTemplate
from recordmill.transforms.text.chat.layouts import Layouts
from recordmill.transforms.text.chat.messages import (
    ASSISTANT,
    USER,
    BadChat,
    Message,
    calls_of,
    parse_messages,
    parse_tools,
    texts_in,
)
from recordmill.transforms.text.chat.placeholders import PLACEHOLDER, placeholder, require
from recordmill.transforms.text.chat.probes import TemplateProbe
from recordmill.transforms.text.chat.release_0_2 import AnswerFinder02, Span
from recordmill.transforms.text.chat.sandbox import (
    BASE_SECONDS,
    OUT_OF_TIME,
    ChatTemplate,
    LimitExceeded,
    resource_limits,
)

if TYPE_CHECKING:
    from recordmill.schemas.vocabularies import VocabularyOptions
    from recordmill.transforms.text.chat.plain_chats import Roles

R = TypeVar("R")

_MESSAGE_SIZE = 32
"""The size that each message adds to its chat, besides its text."""
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode
_MAX_LIMIT_FAILURES = 8
"""After this many consecutive chats exceed a limit, the template is to blame and the build stops."""


@dataclass(frozen=True)
class RenderOptions:
    """Everything that a helper process needs to render chats."""

    template: str
    tool_template: str | None
    """The model's template for chats with tools, if it has a separate one."""
    variables: Mapping[str, Any]
    control_pattern: str
    """A regular expression for the tokenizer's special tokens."""
    forbidden_pattern: str | None = None
    """A regular expression for the tokens that no message may contain."""
    text_options: "VocabularyOptions | None" = None
    """The options that normalize the contents, if any do."""
    loss_on: Literal["assistant", "last"] | None = None
    needs_answer: bool = True
    generation_prompt: bool = False
    end_token: str = ""
    """A token to append to each text, unless the template already ends with it."""
    before_0_3: bool = False
    """Whether to render as release 0.2 did, which passed the messages to the template unchanged."""


@dataclass(frozen=True)
class RenderedChats:
    """The texts of some rows. A null or rejected chat has empty text."""

    texts: list[str] = field(default_factory=list)
    trained: list[tuple[int, int, int]] = field(default_factory=list)
    """Each trained span, as (row, start byte, end byte)."""
    problems: dict[Reason, dict[int, str]] = field(default_factory=dict)
    """The message for each rejected row, by reason."""


class _SpecialTokenInMessage(BadChat):
    """A message contains a special token."""


def render_in_helper(
    rows: Indices, columns: Sequence[pa.Array], tools: pa.Array, options: RenderOptions
) -> RenderedChats:
    """Render the chats of the ascending `rows`. `columns` are the messages, or a prompt and a completion."""
    tools, *columns = (column.take(rows) for column in (tools, *columns))
    return _call_with_time_limit(_render_batch, rows.tolist(), columns, tools, options)


def find_layouts_in_helper(roles: Sequence["Roles"], options: RenderOptions) -> list[FixedLayout | None]:
    """Return the fixed layout of the plain chats with each of `roles`, or None if they have none."""
    return _call_with_time_limit(_find_layouts, roles, options)


def _call_with_time_limit(function: Callable[..., R], *arguments: Any) -> R:
    try:
        return call_in_helper(function, *arguments)
    except HelperDied as error:
        if error.status != OUT_OF_TIME:
            raise
        raise SpecError(f"the chat template was stopped after more than {BASE_SECONDS} seconds on one chat") from None


def _find_layouts(roles: Sequence["Roles"], options: RenderOptions) -> list[FixedLayout | None]:
    return list(map(_get_renderer(options).fixed_layout, roles))


def _render_batch(
    rows: list[int], columns: Sequence[pa.Array], tools: pa.Array, options: RenderOptions
) -> RenderedChats:
    renderer, found, limit_failures, previous = _get_renderer(options), RenderedChats(), 0, -1
    for row, given_tools, *given in zip(rows, *(column.to_pylist() for column in (tools, *columns)), strict=True):
        if row > previous + 1:  # The chats in between were assembled, within the limits.
            limit_failures = 0
        previous = row
        try:
            text, spans = ("", []) if None in given else renderer.render(given, given_tools)
            limit_failures = 0
        except BadChat as error:
            if isinstance(error, LimitExceeded):
                limit_failures += 1
                if limit_failures == _MAX_LIMIT_FAILURES:
                    raise SpecError(f"{error}, as for the {limit_failures - 1} chats before it") from None
            reason = Reason.SPECIAL_TOKEN if isinstance(error, _SpecialTokenInMessage) else Reason.BAD_CHAT
            found.problems.setdefault(reason, {})[row] = str(error)
            text, spans = "", []
        found.texts.append(text)
        found.trained.extend((row, start, end) for start, end in _to_byte_spans(text, spans))
    return found


_renderers: list["Renderer"] = []


def _get_renderer(options: RenderOptions) -> "Renderer":
    """Return a cached renderer. The last eight are kept, since a spec may have several chat steps."""
    renderer = next((each for each in _renderers if each.options == options), None)
    if renderer is None:
        with resource_limits(len(options.template) + len(options.tool_template or "")):
            renderer = Renderer(options)
        _renderers[:] = [renderer, *_renderers[:7]]
    return renderer


class Renderer:
    """The compiled templates of one step, with what probing has found out about them."""

    def __init__(self, options: RenderOptions) -> None:
        self.options = options
        self._template = self._tool_template = ChatTemplate(options.template, options.variables)
        if options.tool_template is not None:
            self._tool_template = ChatTemplate(options.tool_template, options.variables)
        self._control = control = re.compile(options.control_pattern)
        self._get_probe = functools.cache(lambda template, has_tools: TemplateProbe(template, control, has_tools))
        self._layouts = Layouts(functools.partial(self._template.render, tools=None, prompt=options.generation_prompt))
        self._forbidden = re.compile(options.forbidden_pattern) if options.forbidden_pattern else None
        with contextlib.suppress(BadChat):  # Raise `SpecError` now, before any row, if the template needs a date.
            self._template.render([{"role": USER, "content": "Text"}], None)

    def render(self, given: list[Any], given_tools: Any) -> tuple[str, list[Span]]:
        """Return a chat's text and its trained spans. `given` has the chat's value in each input column."""
        options = self.options
        try:
            chats = [parse_messages(restore_raw_json(chat), normalize=not options.before_0_3) for chat in given]
            messages = [message for chat in chats for message in chat]
            tools = parse_tools(restore_raw_json(given_tools))
            size = len(_to_json([messages, tools])) + _MESSAGE_SIZE * len(messages)
        except RecursionError:
            raise BadChat("the chat's values are nested too deeply") from None
        if not messages:
            raise BadChat("the chat has no messages")
        if options.text_options:
            _normalize_contents(messages, options.text_options)
        with resource_limits(size):
            if options.before_0_3:
                return self._render_as_0_2(messages, size)
            text, spans = self._render(messages, tools, size, first_trained=len(messages) - len(chats[-1]))
        return _add_end_token(text, spans, options.end_token)

    def fixed_layout(self, roles: "Roles") -> FixedLayout | None:
        """Return the layout of the plain chats with these roles, or None if each must be rendered to know its text."""
        every_role = [role for column in roles for role in column]
        given = [{"role": role, "content": placeholder(index)} for index, role in enumerate(every_role)]
        with contextlib.suppress(BadChat, SpecError, MemoryError), resource_limits(len(self.options.template)):
            if given and (template := self._placeholder_template):
                return self._find_layout(template, parse_messages(given), len(given) - len(roles[-1]))
        return None

    @functools.cached_property
    def _placeholder_template(self) -> PlaceholderTemplate | None:
        with contextlib.suppress(BadChat, SpecError):
            return PlaceholderTemplate(self.options.template, self.options.variables)
        return None

    def _find_layout(self, template: PlaceholderTemplate, messages: list[Message], first_trained: int) -> FixedLayout:
        """Take the steps of `render` with placeholders. Raise `BadChat` if one fails or could depend on a content."""
        options = self.options
        self._check_tokens(messages, None)
        template.sandbox.reset()
        text = template.render(messages, None, prompt=options.generation_prompt)
        anchors = self._layouts.anchors(messages, text) or []
        require(len(anchors) == len(messages) == len(PLACEHOLDER.findall(text)))
        spans = []
        if trained := self._trained_messages(messages, first_trained):
            answers = FixedAnswerFinder(text, messages, self._get_probe(self._template, False), template)
            spans = [(answer.start, answer.end) for answer in answers.answers(anchors) if answer.message in trained]
        if token := options.end_token:  # The last content must not decide whether the text ends with the token.
            closing = text[anchors[-1].at :].rstrip()
            require(closing == token or not token.endswith(closing))
        return FixedLayout.of(*_add_end_token(text, spans, token), frozenset(template.sandbox.excluded))

    def _render(self, messages: list[Message], tools: Any, size: int, first_trained: int) -> tuple[str, list[Span]]:
        options = self.options
        template = self._tool_template if tools is not None or any(map(calls_of, messages)) else self._template
        probe = self._get_probe(template, bool(tools))
        render = functools.partial(template.render, tools=tools, size=size, prompt=options.generation_prompt)
        messages = probe.convert_arguments(messages)
        self._check_tokens(messages, tools)
        try:
            text = render(messages)
        except BadChat as error:
            messages, text = _retry_with_empty_contents(messages, probe.empty_content, render, error)
        anchors = None if tools else self._layouts.anchors(messages, text)
        get_anchors = anchors.copy if anchors else MessageLocator(messages, text, render).anchors
        if not (trained := self._trained_messages(messages, first_trained)):
            return text, []
        answers = AnswerFinder(text, messages, probe).answers(get_anchors())
        return text, [(answer.start, answer.end) for answer in answers if answer.message in trained]

    def _render_as_0_2(self, messages: list[Message], size: int) -> tuple[str, list[Span]]:
        self._check_tokens(messages, None)
        render = functools.partial(self._template.render, tools=None, size=size)
        text = render(messages)
        return text, AnswerFinder02(render, self._control).find(text, messages) if self.options.loss_on else []

    def _trained_messages(self, messages: list[Message], first: int) -> set[int]:
        """Return the indices of the trained messages, from index `first` on."""
        options = self.options
        if options.loss_on is None:
            return set()
        answers = [index for index in range(first, len(messages)) if messages[index]["role"] == ASSISTANT]
        chosen = answers[-1:] if options.loss_on == "last" else answers
        trained = {index for index in chosen if messages[index].get("weight") not in (0, "0")}
        if not trained and options.needs_answer:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages[first:])) or "none"
            cause = "its weight is 0" if answers else f"the roles are {excerpt(roles)}"
            raise BadChat(f"the {'completion' if first else 'chat'} has no answer to train: {cause}")
        return trained

    def _check_tokens(self, messages: list[Message], tools: Any) -> None:
        if self._forbidden and (token := self._forbidden.search("\0".join(texts_in([messages, tools])))):
            raise _SpecialTokenInMessage(
                f"a message holds the special token {excerpt(token[0])}; give the vocabulary `special_in_text: "
                "special` to read it as that token, since a chat cannot keep it `plain`"
            )


def _add_end_token(text: str, spans: list[Span], token: str) -> tuple[str, list[Span]]:
    """Append a token to a text, unless it ends with it."""
    if text.rstrip().endswith(token):
        return text, spans
    if spans and spans[-1][1] == len(text):  # Train the stop token too, since the template wrote none.
        spans = [*spans[:-1], (spans[-1][0], len(text) + len(token))]
    return text + token, spans


def _retry_with_empty_contents(
    messages: list[Message], content: str | None, render: Render, error: BadChat
) -> tuple[list[Message], str]:
    """Retry with `content` in the messages that have only calls, since some templates need exactly "" or null."""
    filled = [each | {"content": content} if calls_of(each) and not each.get("content") else each for each in messages]
    if filled != messages and not isinstance(error, LimitExceeded):
        with contextlib.suppress(BadChat):
            return filled, render(filled)
    raise error


def _normalize_contents(messages: list[Message], options: "VocabularyOptions") -> None:
    from recordmill.transforms.text.splitters import normalize_texts  # Imports Numba, which most helpers do not need.

    with_text = [message for message in messages if isinstance(message.get("content"), str)]
    try:
        contents = pa.array([message["content"] for message in with_text], pa.large_string())
    except UnicodeError:
        raise BadChat("a message holds half of a surrogate pair, which is no character") from None
    for message, content in zip(with_text, normalize_texts(contents, options).to_pylist(), strict=True):
        message["content"] = content


def _to_byte_spans(text: str, spans: list[Span]) -> list[Span]:
    """Convert ascending character spans to UTF-8 byte spans."""
    if text.isascii():
        return spans
    found, done, size = [], 0, 0
    for start, end in spans:
        first = size + len(text[done:start].encode())
        done, size = end, first + len(text[start:end].encode())
        found.append((first, size))
    return found
