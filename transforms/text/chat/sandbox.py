"""A chat template is untrusted text. It is rendered here in Jinja's sandbox, with the settings of transformers.

Whatever would differ between runs is left out: the date, the `random` filter and `lipsum`.
"""

import json
from collections.abc import Mapping, Sized
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from recordmill.schemas.errors import SpecError, excerpt

Message = dict[str, Any]
_LARGEST_POWER_BITS = 4096


class BadChat(Exception):
    """A chat cannot be used, for the reason in the message."""


class _GenerationTag(Extension):
    """Some templates mark the assistant's text with `{% generation %}`. It is rendered as it stands."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Adds limits to Jinja's sandbox, so that a runaway loop or product stops before it has any output."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.limit = self.steps_left = 0
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _refuse, "range": self._range}
        del self.filters["random"], self.globals["lipsum"]

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._spend(1)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > self.limit:
                raise _too_long(self.limit)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_POWER_BITS:
                raise BadChat("the template works out a number that is too large")
        return super().call_binop(context, operator, left, right)

    def _range(self, *arguments: int) -> range:
        numbers = safe_range(*arguments)
        self._spend(len(numbers))
        return numbers

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise BadChat(f"the template takes more than {self.limit:,} steps for this chat")


class ChatTemplate:
    """A compiled template with its variables. It counts its steps, so only one thread may use it at a time."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._sandbox = _Sandbox()
        try:
            self._template = self._sandbox.from_string(source, {"tools": None, "documents": None, **variables})
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(f"line {error.lineno} of the chat template: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise SpecError(f"the chat template cannot be compiled: {excerpt(error, 200)}") from None
        # Jinja copies these for each chat, which is several times quicker from a plain dict.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: list[Message], limit: int, *, prompt: bool = False) -> str:
        """Return the text of a chat, of at most `limit` characters. With `prompt`, an assistant's header follows."""
        self._sandbox.limit = self._sandbox.steps_left = limit
        parts, size = [], 0
        try:
            for part in self._template.generate(messages=messages, add_generation_prompt=prompt):
                parts.append(part)
                if (size := size + len(part)) > limit:
                    raise _too_long(limit)
            text = "".join(parts)
            text.encode()  # An escape in the template can spell half a character.
        except BadChat:
            raise
        except Exception as error:  # A template's expressions can raise any error.
            raise BadChat(f"the template fails on this chat: {type(error).__name__}: {excerpt(error, 200)}") from None
        return text


def _too_long(limit: int) -> BadChat:
    return BadChat(f"the template makes more than {limit:,} characters of this chat")


def _refuse(message: Any) -> NoReturn:
    raise BadChat(f"the template refuses this chat: {excerpt(str(message), 200)}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
