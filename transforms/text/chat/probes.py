"""What does a template write around an answer, and how does it take arguments? Short made-up chats show that."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.errors import excerpt
from recordmill.transforms.rows.written import parsed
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
"""Stands for a role, since a template may write the answer to such a message otherwise than to a chat's first."""
_BEFORE, _ANSWER, _AFTER = "70000001", "70000002", "70000003"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _PARAMETERS}}]
_ARGUMENTS = {"key": _ANSWER}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALL_ID = "call00001"


@dataclass(frozen=True)
class Opening:
    """A template writes this between a message and the answer to it."""

    headers: list[str]
    """What comes before every answer, and then its shorter and shorter endings. Its start may vary with the message."""
    prefill: str
    """What the generation prompt has beyond that, such as <think>."""
    closers: list[str]
    """Like `headers`, but only as far as they close the message."""


@dataclass(frozen=True)
class Closing:
    """A template writes this after an answer's content, or after its last call."""

    shared: str
    """What it writes whether or not the chat goes on."""
    at_the_end: str
    """What follows that if the chat ends."""
    going_on: str
    """What follows that, up to the next content, if it does not."""


class Probes:
    """Each question is put to the template once. A template may write otherwise for a chat that `has_tools`."""

    def __init__(self, template: ChatTemplate, control: re.Pattern[str], has_tools: bool) -> None:
        self._template, self._tools = template, _TOOLS if has_tools else None
        self.control = control
        self.delimiter = re.compile(rf"{control.pattern}|<[^<>\s]+>|\[/?[A-Z_]+\]")
        """A special token, or a tag that the tokenizer does not have as one."""
        self._unit = re.compile(rf"{self.delimiter.pattern}|\w+|.", re.DOTALL)
        self.prefill_under = functools.lru_cache(maxsize=16)(self._prefill_under)
        self._openings: dict[str, Opening | None] = {}

    def shared_start(self, first: str, *others: str) -> str:
        """Return what some texts begin with, without cutting a special token, a tag or a word."""
        size = 0
        for units in zip(*map(self._unit.finditer, (first, *others)), strict=False):
            if len({unit[0] for unit in units}) > 1:
                break
            size = units[0].end()
        return first[:size]

    def with_fitting_arguments(self, messages: list[Message]) -> list[Message]:
        """Return the messages with each call's arguments as an object or as JSON text, as the template needs them."""
        return [
            each | {"tool_calls": list(map(self._fitted, calls))} if (calls := calls_of(each)) else each
            for each in messages
        ]

    def _fitted(self, call: Message) -> Message:
        arguments = function_of(call).get("arguments")
        takes_objects, takes_text = self._argument_forms
        if isinstance(arguments, str) and not takes_text:
            if isinstance(value := parsed(arguments.strip() or "{}"), str):
                raise BadChat(f"the arguments of a tool call are not JSON: {excerpt(arguments)}")
            return with_function(call, arguments=value)
        if isinstance(arguments, dict) and not takes_objects:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    @functools.cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether the template writes an object properly, and whether it so writes JSON text."""
        text = json.dumps(_ARGUMENTS)
        chats = ([_said(USER), _call(each, self.no_content)] for each in (_ARGUMENTS, text))
        of_object, of_text = (self._render(chat) or "" for chat in chats)
        if _ANSWER not in of_object and _ANSWER not in of_text:  # It writes no arguments, or not of such a call.
            return True, True
        if _ANSWER not in of_object or repr(_ARGUMENTS) in of_object:
            return _ANSWER in of_object, text in of_text
        return True, re.sub(r"\s", "", of_text) == re.sub(r"\s", "", of_object)

    def opening(self, role: str) -> Opening | None:
        """Return what comes between a message of some role and its answer."""
        role = role if role in (SYSTEM, LATER_SYSTEM, TOOL) else USER
        if role not in self._openings:
            like = SYSTEM if role == LATER_SYSTEM else USER
            self._openings[role] = self._opening(role) or (None if role == USER else self.opening(like))
        return self._openings[role]

    def _opening(self, role: str) -> Opening | None:
        if role == LATER_SYSTEM:
            chat = [_said(USER), _said(SYSTEM, _BEFORE)]
        else:
            chat = [*([_said(USER), self._call("value")] if role == TOOL else []), _said(role, _BEFORE)]
        answer = _said(ASSISTANT, _ANSWER)
        leads = self._leads([*chat, answer], [*chat, answer, _said(USER)])
        if not leads:
            return None
        prompt, unprompted = self._render(chat, prompt=True), self._render(chat) or ""
        if prompt is None or prompt == unprompted or _BEFORE not in prompt:
            prompt = self.shared_start(*leads)
        prompt = prompt.rpartition(_BEFORE)[2]
        leads += self._leads([*chat, self._call(_ANSWER)], [*chat, answer | dict.fromkeys(_REASONING, "Text")])
        header = self.shared_start(prompt, *leads)
        closer = self.shared_start(header, unprompted.rpartition(_BEFORE)[2])
        # A template may write less before a call once it has written one.
        history = [_said(USER), self._call("value"), _said(TOOL), _said(ASSISTANT)]
        later = self.shared_start(header, *self._leads([*history, *chat, self._call(_ANSWER)]))
        headers = dict.fromkeys([*self._endings(header), *self._endings(later)])
        return Opening(list(headers), prompt[len(header) :], self._endings(closer))

    def _prefill_under(self, system: str, header: str) -> str:
        """Return what the generation prompt has after its header under a system message, which may end thinking."""
        prompt = self._render([_said(SYSTEM, system), _said(USER, _BEFORE)], prompt=True) or ""
        return prompt.rpartition(_BEFORE)[2].partition(header)[2] if header and _BEFORE in prompt else ""

    def _endings(self, text: str) -> list[str]:
        starts = {0, *(found.start() for found in self.delimiter.finditer(text))}
        starts.update(found.end() for found in re.finditer("\n", text))
        return [text[start:] for start in sorted(starts) if not start or text[start:].strip()]

    def _leads(self, *chats: list[Message]) -> list[str]:
        return [lead for chat in chats if (lead := _between(self._render(chat), _BEFORE, _ANSWER)) is not None]

    @functools.cached_property
    def closing(self) -> Closing | None:
        return self._closing(_said(ASSISTANT, _ANSWER), USER)

    @functools.cached_property
    def closing_of_calls(self) -> Closing | None:
        return self._closing(self._call(_ANSWER), TOOL)

    def _closing(self, answer: Message, role: str) -> Closing | None:
        last = self._render([_said(USER), answer])
        if last is None or _ANSWER not in last:
            return None
        last = last.rpartition(_ANSWER)[2]
        inner = _between(self._render([_said(USER), answer, _said(role, _AFTER)]), _ANSWER, _AFTER)
        shared = last if inner is None else self.shared_start(last, inner)
        tokens = list(self.control.finditer(shared))
        if tokens and inner and all(re.match(r"\w", text[tokens[-1].end() :]) for text in (last, inner)):
            # The template always ends with a generation prompt, and this token comes before the name of any role.
            shared = shared[: tokens[-1].start()] if tokens[1:] else shared
        return Closing(shared, last[len(shared) :], (inner or "")[len(shared) :])

    def _render(self, chat: list[Message], *, prompt: bool = False) -> str | None:
        """Return a chat's text, or None if the template has no use for such a chat."""
        for messages in (chat, [_said(SYSTEM), *chat]):
            with contextlib.suppress(BadChat):
                return self._template.render(messages, self._tools, prompt=prompt)
        return None

    def _call(self, value: str) -> Message:
        return self.with_fitting_arguments([_call({"key": value}, self.no_content)])[0]

    @functools.cached_property
    def no_content(self) -> str | None:
        """The content of a message with calls. Some templates write the calls only if it is null."""
        chats = ([_said(USER), _call(each, "")] for each in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        return "" if any(_ANSWER in (self._render(chat) or "") for chat in chats) else None


def _said(role: str, content: str = "Text") -> Message:
    return {"role": role, "content": content} | ({"tool_call_id": _CALL_ID, "name": "find"} if role == TOOL else {})


def _call(arguments: Any, content: str | None) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": ASSISTANT, "content": content, "tool_calls": [call]}


def _between(text: str | None, first: str, second: str) -> str | None:
    before, found, _ = (text or "").partition(second)
    return before.rpartition(first)[2] if found and first in before else None
