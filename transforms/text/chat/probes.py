"""Learn what a template writes around an answer, and how it takes tool arguments, by rendering short test chats."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.errors import excerpt
from recordmill.transforms.rows.raw_json import parse_json_or_text
from recordmill.transforms.text.chat.messages import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    BadChat,
    Message,
    calls_of,
    function_of,
    with_function,
)
from recordmill.transforms.text.chat.sandbox import ChatTemplate

LATER_SYSTEM = "system after a question"
"""A pseudo-role, since a template may start an answer differently after a later system message than after the first."""
BEFORE, _ANSWER, _AFTER = "70000001", "70000002", "70000003"
"""The contents of an answer and of the messages around it, by which they are found in the rendered text."""
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _PARAMETERS}}]
_ARGUMENTS = {"key": _ANSWER}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALL_ID = "call00001"


@dataclass(frozen=True)
class AnswerPrefix:
    """What a template writes between a message and the answer to it."""

    headers: list[str]
    """The text before every answer, then ever shorter suffixes of it, since its start may vary with the message."""
    prefill: str
    """What the generation prompt adds after the header, such as <think>."""
    closers: list[str]
    """Like `headers`, but only the text that closes the previous message."""


@dataclass(frozen=True)
class AnswerSuffix:
    """What a template writes after an answer's content, or after its last tool call."""

    shared: str
    """The text that is written whether or not the chat continues."""
    if_last: str
    """What follows `shared` if the chat ends."""
    if_continued: str
    """What follows `shared`, up to the next content, if the chat continues."""


class TemplateProbe:
    """Cached findings about one template.

    Args:
        control: A pattern for the tokenizer's special tokens.
        has_tools: Whether to probe with tools, which may change what the template writes.
    """

    def __init__(self, template: ChatTemplate, control: re.Pattern[str], has_tools: bool) -> None:
        self._template, self._tools = template, _TOOLS if has_tools else None
        self.control = control
        self.delimiter = re.compile(rf"{control.pattern}|<[^<>\s]+>|\[/?[A-Z_]+\]")
        """A pattern for a special token, or for a tag that is not a special token of this tokenizer."""
        self._unit = re.compile(rf"{self.delimiter.pattern}|\w+|.", re.DOTALL)
        self.prefill_under = functools.lru_cache(maxsize=16)(self._prefill_under)
        self._prefixes: dict[str, AnswerPrefix | None] = {}

    def _common_prefix(self, first: str, *others: str) -> str:
        """Return the common prefix of some texts, without cutting a special token, a tag or a word."""
        size = 0
        for units in zip(*map(self._unit.finditer, (first, *others)), strict=False):
            if len({unit[0] for unit in units}) > 1:
                break
            size = units[0].end()
        return first[:size]

    def convert_arguments(self, messages: list[Message]) -> list[Message]:
        """Return the messages with each call's arguments as an object or as JSON text, whichever the template needs."""
        return [
            each | {"tool_calls": list(map(self._convert_arguments, calls))} if (calls := calls_of(each)) else each
            for each in messages
        ]

    def _convert_arguments(self, call: Message) -> Message:
        arguments = function_of(call).get("arguments")
        takes_objects, takes_text = self._argument_support
        if isinstance(arguments, str) and not takes_text:
            if isinstance(value := parse_json_or_text(arguments.strip() or "{}"), str):
                raise BadChat(f"the arguments of a tool call are not JSON: {excerpt(arguments)}")
            return with_function(call, arguments=value)
        if isinstance(arguments, dict) and not takes_objects:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    @functools.cached_property
    def _argument_support(self) -> tuple[bool, bool]:
        """Whether the template renders arguments properly if they are an object, and if they are JSON text."""
        text = json.dumps(_ARGUMENTS)
        chats = ([_make_message(USER), _make_call(each, self.empty_content)] for each in (_ARGUMENTS, text))
        of_object, of_text = (self._render(chat) or "" for chat in chats)
        if _ANSWER not in of_object and _ANSWER not in of_text:  # It writes no arguments, at least for this call.
            return True, True
        if _ANSWER not in of_object or repr(_ARGUMENTS) in of_object:
            return _ANSWER in of_object, text in of_text
        return True, re.sub(r"\s", "", of_text) == re.sub(r"\s", "", of_object)

    def answer_prefix(self, role: str) -> AnswerPrefix | None:
        """Return what comes between a message of `role` and its answer, or None if the template writes no answer."""
        role = role if role in (SYSTEM, LATER_SYSTEM, TOOL) else USER
        if role not in self._prefixes:
            fallback = SYSTEM if role == LATER_SYSTEM else USER
            self._prefixes[role] = self._probe_prefix(role) or (None if role == USER else self.answer_prefix(fallback))
        return self._prefixes[role]

    def _probe_prefix(self, role: str) -> AnswerPrefix | None:
        if role == LATER_SYSTEM:
            chat = [_make_message(USER), _make_message(SYSTEM, BEFORE)]
        else:
            chat = [
                *([_make_message(USER), self._make_call("value")] if role == TOOL else []),
                _make_message(role, BEFORE),
            ]
        answer = _make_message(ASSISTANT, _ANSWER)
        lead_ins = self._texts_before_answer([*chat, answer], [*chat, answer, _make_message(USER)])
        if not lead_ins:
            return None
        prompt, unprompted = self._render(chat, prompt=True), self._render(chat) or ""
        if prompt is None or prompt == unprompted or BEFORE not in prompt:
            prompt = self._common_prefix(*lead_ins)
        prompt, unprompted = prompt.rpartition(BEFORE)[2], unprompted.rpartition(BEFORE)[2]
        prompt = self._as_within_chat(prompt, unprompted, lead_ins[0])
        lead_ins += self._texts_before_answer(
            [*chat, self._make_call(_ANSWER)], [*chat, answer | dict.fromkeys(_REASONING, "Text")]
        )
        header = self._common_prefix(prompt, *lead_ins)
        closer = self._common_prefix(header, unprompted)
        # A template may write a shorter header before a call if the chat already has one.
        history = [_make_message(USER), self._make_call("value"), _make_message(TOOL), _make_message(ASSISTANT)]
        later = self._common_prefix(header, *self._texts_before_answer([*history, *chat, self._make_call(_ANSWER)]))
        headers = dict.fromkeys([*self._suffixes(header), *self._suffixes(later)])
        return AnswerPrefix(list(headers), prompt[len(header) :], self._suffixes(closer))

    def _as_within_chat(self, prompt: str, unprompted: str, lead_in: str) -> str:
        """Return `prompt` with the message before it closed as in `lead_in`. A last message may close differently."""
        closer, shared = self._common_prefix(prompt, unprompted), self._common_prefix(prompt, lead_in)
        opening = prompt[len(closer) :].lstrip()
        if len(shared) < len(closer) and (first := self._unit.match(opening)):
            at = lead_in.find(first[0], len(shared))
            return prompt if at < 0 else lead_in[:at] + opening
        return prompt

    def _prefill_under(self, system: str, header: str) -> str:
        """Return the generation prompt's prefill under a system message, which may switch thinking off."""
        prompt = self._render(prefill_chat(system), prompt=True, size=len(system)) or ""
        return prompt.rpartition(BEFORE)[2].partition(header)[2] if header and BEFORE in prompt else ""

    def _suffixes(self, text: str) -> list[str]:
        """Return the text, and its suffixes that start at a delimiter or a line, longest first."""
        starts = {0, *(found.start() for found in self.delimiter.finditer(text))}
        starts.update(found.end() for found in re.finditer("\n", text))
        return [text[start:] for start in sorted(starts) if not start or text[start:].strip()]

    def _texts_before_answer(self, *chats: list[Message]) -> list[str]:
        """Return the text between `BEFORE` and `_ANSWER` in each chat that renders both."""
        return [lead_in for chat in chats if (lead_in := _between(self._render(chat), BEFORE, _ANSWER)) is not None]

    @functools.cached_property
    def answer_suffix(self) -> AnswerSuffix | None:
        return self._probe_suffix(_make_message(ASSISTANT, _ANSWER), USER)

    @functools.cached_property
    def calls_suffix(self) -> AnswerSuffix | None:
        return self._probe_suffix(self._make_call(_ANSWER), TOOL)

    def _probe_suffix(self, answer: Message, role: str) -> AnswerSuffix | None:
        last = self._render([_make_message(USER), answer])
        if last is None or _ANSWER not in last:
            return None
        last = last.rpartition(_ANSWER)[2]
        inner = _between(self._render([_make_message(USER), answer, _make_message(role, _AFTER)]), _ANSWER, _AFTER)
        shared = last if inner is None else self._common_prefix(last, inner)
        tokens = list(self.control.finditer(shared))
        if tokens and inner and all(re.match(r"\w", text[tokens[-1].end() :]) for text in (last, inner)):
            # The template always ends with a generation prompt, and this token comes before the name of any role.
            shared = shared[: tokens[-1].start()] if tokens[1:] else shared
        return AnswerSuffix(shared, last[len(shared) :], (inner or "")[len(shared) :])

    def _render(self, chat: list[Message], *, prompt: bool = False, size: int = 0) -> str | None:
        """Render a test chat, with a system message if it needs one. Return None if the template refuses it."""
        for messages in (chat, [_make_message(SYSTEM), *chat]):
            with contextlib.suppress(BadChat):
                return self._template.render(messages, self._tools, size=size, prompt=prompt)
        return None

    def _make_call(self, value: str) -> Message:
        return self.convert_arguments([_make_call({"key": value}, self.empty_content)])[0]

    @functools.cached_property
    def empty_content(self) -> str | None:
        """The content for a message that has only calls. Some templates write the calls only if it is null."""
        chats = ([_make_message(USER), _make_call(each, "")] for each in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        return "" if any(_ANSWER in (self._render(chat) or "") for chat in chats) else None


def prefill_chat(system: str) -> list[Message]:
    """Return the test chat whose generation prompt shows the prefill under a system message."""
    return [_make_message(SYSTEM, system), _make_message(USER, BEFORE)]


def _make_message(role: str, content: str = "Text") -> Message:
    return {"role": role, "content": content} | ({"tool_call_id": _CALL_ID, "name": "find"} if role == TOOL else {})


def _make_call(arguments: Any, content: str | None) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": ASSISTANT, "content": content, "tool_calls": [call]}


def _between(text: str | None, first: str, second: str) -> str | None:
    before, found, _ = (text or "").partition(second)
    return before.rpartition(first)[2] if found and first in before else None
