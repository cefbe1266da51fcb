"""Render a chat with a placeholder for each content, so that the text holds for any contents.

A template may pass a placeholder around, join it to other text and write it. Every operation that could look into it
goes through a check, and is refused unless it is known to be safe. A few, such as `'<think>' in content`, give one
result for nearly all contents. These are allowed, and record a pattern for the contents that could give another.
"""

import datetime
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from recordmill.transforms.text.chat.messages import BadChat
from recordmill.transforms.text.chat.sandbox import COUNTED, Sandbox

PLACEHOLDER = re.compile("[\U00100000-\U001000ff]")
_SPACE = r"[\t-\r\x1c-\x20\x85\p{Z}]"
"""The characters that `str.strip` removes. The patterns for contents are in Arrow's syntax."""
_BLANK, _PADDED = f"^{_SPACE}*$", (f"^{_SPACE}", f"{_SPACE}$")
_MAX_PATTERNS, _MAX_PATTERN_LENGTH, _MAX_VALUES = 32, 64, 1024
_MAX_COPIES = 32
"""A template that copies a content more often might exceed its memory limit on a real one."""
_MAX_SECONDS = 0.25
"""The CPU time for one chat. The checks can make a loop hundreds of times slower, and must not stop the build."""

_SCALARS = (type(None), bool, int, float, range, datetime.datetime, jinja2.Undefined)
_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "true", "false"}
_EQUALITY_TESTS = {"eq", "==", "equalto", "ne", "!="}
_LIST_FILTERS = {"length", "count", "list", "first", "last", "reverse", "selectattr", "rejectattr"}
"""These look into an item only through the sandbox's `getitem` and tests."""
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "replace"}
_LOOP_VARIABLES = {"_loop_vars", "_block_vars"}
"""Jinja passes these to every call, and removes them again."""
_TEST_OF_OPERATOR = {"eq": "eq", "ne": "ne", "gt": "gt", "gteq": "ge", "lt": "lt", "lteq": "le", "in": "in"}
_KNOWN_NODES = (
    *(nodes.Template, nodes.Output, nodes.TemplateData, nodes.Scope, nodes.If, nodes.For, nodes.Break, nodes.Continue),
    *(nodes.Assign, nodes.AssignBlock, nodes.Name, nodes.NSRef, nodes.Macro, nodes.Call, nodes.Keyword, nodes.Filter),
    *(nodes.Const, nodes.Tuple, nodes.List, nodes.Dict, nodes.Pair, nodes.Getattr, nodes.Getitem, nodes.Slice),
    *(nodes.Test, nodes.Compare, nodes.Operand, nodes.CondExpr, nodes.Concat, nodes.BinExpr, nodes.UnaryExpr),
)


class DependsOnContent(BadChat):
    """The text of a chat, or the span of an answer, may depend on what a content says."""


def placeholder(index: int) -> str:
    """Return the private-use character that stands for the content of a message."""
    return chr(0x100000 + index)


def require(is_safe: object) -> None:
    if not is_safe:
        raise DependsOnContent


class PlaceholderSandbox(Sandbox):
    """A sandbox in which a placeholder behaves like every content that matches none of `excluded`."""

    intercepted_binops = frozenset(Sandbox.default_binop_table)

    def __init__(self) -> None:
        super().__init__()
        self.excluded: set[str] = set()
        self._copies: Counter[str] = Counter()
        self._deadline = 0.0
        self.tests |= {name: _checked(name, test, self._check_test) for name, test in self.tests.items()}
        self.filters |= {
            name: _checked(name, each, self._check_filter) for name, each in self.filters.items() if name != COUNTED
        }
        self.filters |= {"as text": self._as_text, "as list": _as_list, "as constant": _as_constant}

    def reset(self) -> None:
        """Start another chat. No content may be blank, so a placeholder is true like its content."""
        self.excluded, self._copies = {_BLANK}, Counter()

    def exclude_text(self, text: str, *, at_start: bool = False) -> None:
        """Exclude the contents that contain a text, or that start with it."""
        escaped = "".join(f"\\x{{{ord(each):x}}}" for each in text[:_MAX_PATTERN_LENGTH])
        self.excluded.add("^" * at_start + escaped)
        require(len(self.excluded) <= _MAX_PATTERNS)

    def exclude_padded(self) -> None:
        """Exclude the contents that start or end with white space."""
        self.excluded.update(_PADDED)

    def parse_with_checks(self, source: str) -> nodes.Template:
        tree = _AddChecks().visit(super().parse_with_checks(source))
        tree.set_lineno(1).set_environment(self)
        return tree

    def getitem(self, obj: Any, argument: Any) -> Any:
        require(_is_constant(argument))
        return super().getitem(obj if isinstance(argument, str) else _as_list(obj), argument)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not (type(function) is Macro or (function is Namespace and not arguments)):
            require(_is_constant([arguments, [value for key, value in keywords.items() if key not in _LOOP_VARIABLES]]))
            if function is not safe_range:
                self._check_method(function, arguments)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str:
            return self._as_text(left + right)
        require((operator == "+" and type(left) is type(right) is list) or _is_constant([left, right]))
        return super().call_binop(context, operator, left, right)

    def count_items(self, items: Iterable[Any]) -> Iterator[Any]:
        return super().count_items(_as_list(items))

    def _step(self) -> None:
        if not self.steps:
            self._deadline = time.thread_time() + _MAX_SECONDS
        require(time.thread_time() < self._deadline)
        super()._step()

    def _as_text(self, value: Any) -> Any:
        """Check a value that is written, or joined to other text."""
        if type(value) is not str:
            return _as_constant(value)
        self._count_copies(value)
        return value

    def _count_copies(self, text: str) -> None:
        self._copies.update(PLACEHOLDER.findall(text))
        require(max(self._copies.values(), default=0) <= _MAX_COPIES)

    def _check_method(self, method: Any, arguments: Sequence[Any]) -> None:
        """Check a call whose arguments are constant."""
        require(hasattr(method, "__self__"))
        owner, name = method.__self__, method.__name__
        if _is_constant(owner) or (type(owner) is dict and name == "get"):
            return
        if name in ("strip", "lstrip", "rstrip"):
            self._check_strip(owner, arguments)
        else:
            require(name in _SEARCHES and arguments)
            self._check_search(owner, arguments[0])

    def _check_strip(self, text: Any, arguments: Sequence[Any]) -> None:
        require(type(text) is str and all(type(each) is str and each.isspace() for each in arguments))
        self.exclude_padded()
        if not PLACEHOLDER.fullmatch(text):  # A content alone has nothing to strip, and is not copied.
            self._count_copies(text)

    def _check_search(self, text: Any, wanted: Any) -> None:
        """Allow a search in a whole content, for a text that it then must not contain."""
        require(type(text) is type(wanted) is str and PLACEHOLDER.fullmatch(text) and _is_constant(wanted))
        self.exclude_text(wanted)

    def _check_filter(self, name: str, value: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        if name in ("default", "d"):
            return
        require(_is_constant([arguments, keywords]))
        if _is_constant(value) or (type(value) is str and name == "string"):
            return
        if name == "trim":
            self._check_strip(value, [*arguments, *keywords.values()])
        elif name == "replace" and arguments:
            self._check_search(value, arguments[0])
        else:
            require(name in _LIST_FILTERS)
            _as_list(value)

    def _check_test(self, name: str, value: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        if name in _TYPE_TESTS or _is_constant([value, arguments, keywords]):
            return
        require(len(arguments) == 1)
        other = arguments[0]
        if name == "in" and type(other) is dict:
            _as_constant(value)
        elif name == "in":
            self._check_search(other, value)
        else:
            require(name in _EQUALITY_TESTS)
            value, other = (other, value) if _is_constant(value) else (value, other)
            if not (other is None or (type(other) is str and other == "")):
                self._check_search(value, other)


class _AddChecks(NodeTransformer):
    """Add a check to each operation that Jinja would compile to plain Python, and so hide from the sandbox."""

    def visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> Any:
        require(isinstance(node, _KNOWN_NODES))
        self.generic_visit(node)
        match node:
            case nodes.Output() | nodes.Concat():
                node.nodes = [_through("as text", each) for each in node.nodes]
            case nodes.Getitem(arg=nodes.Slice()):
                node.node = _through("as list", node.node)
            case nodes.Pair():
                node.key = _through("as constant", node.key)
            case nodes.Assign(target=nodes.Tuple()):
                node.node = _through("as constant", node.node)
            case nodes.For(target=nodes.Tuple(), iter=nodes.Filter(node=nodes.Expr() as items) as counted):
                counted.node = _through("as constant", items)
            case nodes.AssignBlock():
                require(not isinstance(node.target, nodes.Tuple))
            case nodes.Call() | nodes.Filter() | nodes.Test():
                require(node.dyn_args is None and node.dyn_kwargs is None)
            case nodes.Compare(ops=[operand]):
                name = _TEST_OF_OPERATOR.get(operand.op, "in")
                test = nodes.Test(node.expr, name, [operand.expr], [], None, None)
                return nodes.Not(test) if operand.op == "notin" else test
            case nodes.Compare():
                node.expr = _through("as constant", node.expr)
                for operand in node.ops:
                    operand.expr = _through("as constant", operand.expr)
        return node


def _through(check: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, check, [], [], None, None)


def _checked(name: str, function: Any, check: Callable[..., None]) -> Callable[..., Any]:
    """Return a filter or test that first calls `check` with its name, value, arguments and keywords."""
    first = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        check(name, arguments[first], arguments[first + 1 :], keywords)
        return function(*arguments, **keywords)

    return call


def _is_constant(value: Any) -> bool:
    """Return whether a value is known to hold no placeholder."""
    waiting = [value]
    for _ in range(_MAX_VALUES):
        value = waiting.pop()
        if type(value) in (list, tuple):
            waiting += value
        elif type(value) is dict:
            waiting += [*value, *value.values()]
        elif PLACEHOLDER.search(value) if type(value) is str else type(value) not in _SCALARS:
            return False
        if not waiting:
            return True
    return False


def _as_constant(value: Any) -> Any:
    require(_is_constant(value))
    return value


def _as_list(value: Any) -> Any:
    """Check a value whose items are read. A content's characters are unknown, as is the order of a message's keys."""
    return _as_constant(value) if isinstance(value, str | dict) else value
