"""Render an untrusted chat template in Jinja's sandbox, with the settings of transformers.

Whatever would differ between runs is removed: the clock, the `random` filter and `lipsum`. Steps and characters are
counted, so that a chat passes or fails alike on every machine. `resource_limits` stops what those counts cannot see.
"""

import contextlib
import datetime
import functools
import json
import os
import signal
import sys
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

if sys.platform == "linux":
    import resource

BASE_LIMIT, LIMIT_FACTOR = 1 << 16, 8
"""A chat may render to BASE_LIMIT characters, plus LIMIT_FACTOR for each character of its messages and tools."""
_LARGEST_POWER_BITS = 4096
COUNTED = "counted items"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_NO_DATE = jinja2.Undefined(name="strftime_now")
"""An undefined clock, so that a template that tests for one falls back on its own fixed date."""
_BASE_BYTES, _BYTES_PER_CHARACTER = 128 << 20, 256
BASE_SECONDS, _CHARACTERS_PER_SECOND = 5, 10_000
OUT_OF_TIME = -getattr(signal, "SIGVTALRM", 0)
"""The exit status of a process that has used up its CPU time."""


class LimitExceeded(BadChat):
    """The template exceeded a limit on its steps, output or memory."""


class _GenerationTag(Extension):
    """The `{% generation %}` tag, with which some templates mark the assistant's text. Its body renders unchanged."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox that counts calls and loop iterations, and refuses a product or power that is too large."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.max_characters = self.max_steps = self.steps = 0
        self._is_safe: dict[tuple[type, str], bool] = {}
        self.filters |= {"tojson": _to_json, COUNTED: self._count_filter}
        self.globals |= {"raise_exception": _raise_exception, "range": safe_range, "strftime_now": _NO_DATE}
        del self.filters["random"], self.globals["lipsum"]

    def parse_with_checks(self, source: str) -> jinja2.nodes.Template:
        """Parse a template, and pass the items of every loop through the filter that counts them."""
        tree = self.parse(source)
        for loop in list(tree.find_all(For)):
            loop.iter = Filter(loop.iter, COUNTED, [], [], None, None, lineno=loop.lineno, environment=self)
        return tree

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # Jinja gets here through exceptions, slowly.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Remember Jinja's answer, which depends only on the object's type and the name."""
        key = type(obj), attr
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if function is _NO_DATE:
            raise SpecError("the chat template writes today's date; fix one with `chat_options: {date: 2026-01-31}`")
        self._step()
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > self.max_characters:
                raise _too_long(self.max_characters)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_POWER_BITS:
                raise LimitExceeded("the template works out a number that is too large")
        return super().call_binop(context, operator, left, right)

    @jinja2.pass_context  # Without this, Jinja would run the filter on constants while it compiles.
    def _count_filter(self, _: Context, items: Iterable[Any]) -> Iterator[Any]:
        return self.count_items(items)

    def count_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self.steps += 1
        if self.steps > self.max_steps:
            raise LimitExceeded(f"the template takes more than {self.max_steps:,} steps for this chat")


class ChatTemplate:
    """A compiled template with its variables. It counts its steps, so only one thread may use it at a time."""

    def __init__(self, source: str, variables: Mapping[str, Any], sandbox: Sandbox | None = None) -> None:
        self._sandbox, variables = sandbox or Sandbox(), {"documents": None, **variables}
        if "date" in variables:
            variables["strftime_now"] = datetime.datetime.fromisoformat(variables["date"]).strftime
        try:
            self._template = self._sandbox.from_string(self._sandbox.parse_with_checks(source), variables)
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(f"line {error.lineno} of the chat template: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise SpecError(f"the chat template cannot be compiled: {excerpt(error, 200)}") from None
        # Jinja copies the globals for each chat, which is several times faster from a plain dict.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: list[Message], tools: Any, *, size: int = 0, prompt: bool = False) -> str:
        """Render a chat, or raise `BadChat`.

        Args:
            size: The characters in the messages and tools, from which the limits follow.
            prompt: Whether to add the generation prompt.
        """
        sandbox, limit = self._sandbox, BASE_LIMIT + LIMIT_FACTOR * size
        # Some templates look through all the messages for each one.
        sandbox.max_characters, sandbox.max_steps, sandbox.steps = limit, limit + 2 * len(messages) ** 2, 0
        chunks, written = [], 0
        try:
            for chunk in self._template.generate(messages=messages, tools=tools, add_generation_prompt=prompt):
                chunks.append(chunk)
                if (written := written + len(chunk)) > limit:
                    raise _too_long(limit)
            text = "".join(chunks)
            text.encode()  # An escape sequence can produce a lone surrogate.
        except (BadChat, SpecError):
            raise
        except MemoryError:
            raise LimitExceeded("the template takes too much memory for this chat") from None
        except Exception as error:  # A template's expressions can raise any error.
            raise BadChat(f"the template fails on this chat: {type(error).__name__}: {excerpt(error, 200)}") from None
        return text


@contextlib.contextmanager
def resource_limits(size: int) -> Iterator[None]:
    """Limit the memory and CPU time for a chat of `size` characters. Only a helper process may use this.

    Too much memory raises `MemoryError`, and too much time ends the process. A signal handler would not do, since it
    waits for a running C function to return.
    """
    if sys.platform == "linux":
        used = int(os.pread(_memory_file(os.getpid()), 64, 0).split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        max_bytes = used + _BASE_BYTES + _BYTES_PER_CHARACTER * size
        if soft == resource.RLIM_INFINITY or max_bytes < soft:
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard))
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_VIRTUAL, BASE_SECONDS + size / _CHARACTERS_PER_SECOND)
    try:
        yield
    finally:
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@functools.cache
def _memory_file(pid: int) -> int:
    """Open the file that states this process's size, once for each `pid` and not for each chat."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def _too_long(limit: int) -> LimitExceeded:
    return LimitExceeded(f"the template makes more than {limit:,} characters of this chat")


def _raise_exception(message: Any) -> NoReturn:
    raise BadChat(f"the template refuses this chat: {excerpt(str(message), 200)}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Serialize JSON as transformers does. Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
