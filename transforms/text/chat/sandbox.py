"""A chat template is untrusted text. It is rendered here in Jinja's sandbox, with the settings of transformers.

Whatever would differ between runs is left out: the clock, the `random` filter and `lipsum`. Steps and characters are
counted, so that a chat passes or fails alike on every machine. `limits.py` stops what these counts cannot see.
"""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Filter, For, Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.transforms.text.chat.messages import BadChat, Message

BASE_LIMIT, LIMIT_FACTOR = 1 << 16, 8
"""A chat may become this many characters, and so many more for each character of its messages and tools."""
_LARGEST_POWER_BITS = 4096
_COUNTED = "counted items"
_NO_DATE = jinja2.Undefined(name="strftime_now")
"""A template that asks whether there is a clock takes its own fixed date instead."""


class Runaway(BadChat):
    """The template has passed one of its limits."""


class _GenerationTag(Extension):
    """Some templates mark the assistant's text with `{% generation %}`. It is rendered as it stands."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Counts a template's calls and the items of its loops, and refuses a product that is too large."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.most_characters = self.most_steps = self.steps = 0
        self.filters |= {"tojson": _to_json, _COUNTED: self._counted}
        self.globals |= {"raise_exception": _refuse, "range": safe_range, "strftime_now": _NO_DATE}
        del self.filters["random"], self.globals["lipsum"]

    def counting_loops(self, source: str) -> jinja2.nodes.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(For)):
            loop.iter = Filter(loop.iter, _COUNTED, [], [], None, None, lineno=loop.lineno, environment=self)
        return tree

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if function is _NO_DATE:
            raise SpecError("the chat template writes today's date; fix one with `chat_options: {date: 2026-01-31}`")
        self._step()
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > self.most_characters:
                raise _too_long(self.most_characters)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_POWER_BITS:
                raise Runaway("the template works out a number that is too large")
        return super().call_binop(context, operator, left, right)

    @jinja2.pass_context  # Jinja runs other filters on constants while it compiles.
    def _counted(self, _: Context, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self.steps += 1
        if self.steps > self.most_steps:
            raise Runaway(f"the template takes more than {self.most_steps:,} steps for this chat")


class ChatTemplate:
    """A compiled template with its variables. It counts its steps, so only one thread may use it at a time."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._sandbox, variables = _Sandbox(), {"documents": None, **variables}
        if "date" in variables:
            variables["strftime_now"] = datetime.datetime.fromisoformat(variables["date"]).strftime
        try:
            self._template = self._sandbox.from_string(self._sandbox.counting_loops(source), variables)
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(f"line {error.lineno} of the chat template: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise SpecError(f"the chat template cannot be compiled: {excerpt(error, 200)}") from None
        # Jinja copies these for each chat, which is several times quicker from a plain dict.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: list[Message], tools: Any, *, size: int = 0, prompt: bool = False) -> str:
        """Return the text of a chat whose messages and tools have some `size`. `prompt` asks for the next answer."""
        sandbox, limit = self._sandbox, BASE_LIMIT + LIMIT_FACTOR * size
        # Some templates look through all the messages for each one.
        sandbox.most_characters, sandbox.most_steps, sandbox.steps = limit, limit + 2 * len(messages) ** 2, 0
        parts, written = [], 0
        try:
            for part in self._template.generate(messages=messages, tools=tools, add_generation_prompt=prompt):
                parts.append(part)
                if (written := written + len(part)) > limit:
                    raise _too_long(limit)
            text = "".join(parts)
            text.encode()  # An escape can spell half a character.
        except (BadChat, SpecError):
            raise
        except MemoryError:
            raise Runaway("the template takes too much memory for this chat") from None
        except Exception as error:  # A template's expressions can raise any error.
            raise BadChat(f"the template fails on this chat: {type(error).__name__}: {excerpt(error, 200)}") from None
        return text


def _too_long(limit: int) -> Runaway:
    return Runaway(f"the template makes more than {limit:,} characters of this chat")


def _refuse(message: Any) -> NoReturn:
    raise BadChat(f"the template refuses this chat: {excerpt(str(message), 200)}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
