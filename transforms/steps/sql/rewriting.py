"""Rewrite expressions to avoid three harmful habits of DuckDB, with the macros of `rows/duckdb_queries.py`.

To compare text with an integer, DuckDB rounds the text, so that '0.4' equals 0. In a cast it guesses what a zone
abbreviation stands for. And for each slice of a list it copies the whole list, which for the windows of a long series
costs the square of its length.
"""

from collections import Counter
from enum import Flag, auto

from recordmill.transforms.steps.sql.tree import (
    Node,
    children_of,
    column_of,
    expression_of,
    function_of,
    nodes_in,
    parse,
    to_sql,
)

_EQUALITIES = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM"}
_NEVER_TEXT = {"+", "-", "*", "/", "//", "%", "len", "length", "floor", "ceil", "round", "abs", "hash", "draw"}
_SLICES = {"list_slice", "array_slice"}
_PICKS = {"len", "length", "array_length", "list_extract", "array_extract", "list_element", "substr", "substring"}


class Rewrite(Flag):
    NONE = 0
    TEXT = auto()
    """Safe comparisons and casts, for a query with a column of text."""
    SLICES = auto()
    """Slices that copy only their items, for a query with a shared column."""


def rewrite_variants(text: str, root: Node) -> dict[Rewrite, str]:
    """Return the text after each combination of rewrites, or nothing if no rewrite would touch it."""
    if not any(_compares_text(node) or _is_zoned_cast(node) or _is_slice(node) for node in nodes_in(root)):
        return {}
    found = {}
    for rewrites in (Rewrite.TEXT, Rewrite.SLICES, Rewrite.TEXT | Rewrite.SLICES):
        tree, changed = parse(text), False
        for node in reversed(nodes_in(expression_of(tree))):
            if Rewrite.TEXT in rewrites and _compares_text(node):
                _replace(node, _as_numbers(node))
                changed = True
            elif Rewrite.TEXT in rewrites and _is_zoned_cast(node):
                node["child"] = _from_template("_with_sure_zone(a)", a=node["child"])
                changed = True
            elif Rewrite.SLICES in rewrites and _is_slice(node):
                _replace(node, _item_by_item(node))
                changed = True
        if changed:
            found[rewrites] = to_sql(expression_of(tree))
    return found


def indexed_only(root: Node) -> frozenset[str]:
    """Return the columns, in lower case, that are only indexed, sliced or measured, and so can stay shared."""
    whole_uses: Counter[str] = Counter()
    for node in nodes_in(root):
        names = [*node.get("column_names", ())[:1], node.get("catalog"), node.get("schema")]
        whole_uses.update(name.lower() for name in names if name)
        if _is_slice(node) or node["type"] == "ARRAY_EXTRACT" or function_of(node) in _PICKS:
            first = next(children_of(node), None)
            if first and (name := column_of(first)) and "schema" not in node:
                whole_uses[name.lower()] -= 1
    return frozenset(name for name, count in whole_uses.items() if not count)


def _compares_text(node: Node) -> bool:
    """Return whether a node compares something that may be text with something that may be a number."""
    is_nullif = function_of(node) == "nullif" and "schema" not in node
    if not (is_nullif or node["type"] in _EQUALITIES or node["type"] in ("COMPARE_IN", "COMPARE_NOT_IN")):
        return False
    operands = list(children_of(node))
    if len(operands) < 2 or (is_nullif and len(operands) > 2):
        return False
    return any(_may_mix(operands[0], other) or _may_mix(other, operands[0]) for other in operands[1:])


def _may_mix(text: Node, number: Node) -> bool:
    may_be_text = (
        text["class"] not in ("CONSTANT", "COMPARISON", "CONJUNCTION") and function_of(text) not in _NEVER_TEXT
    )
    return may_be_text and (number["class"] != "CONSTANT" or _literal_kind(number) in ("INTEGER", "NUMERIC"))


def _literal_kind(node: Node) -> str | None:
    return node.get("literal", {}).get("kind")


def _as_numbers(node: Node) -> Node:
    """Return the comparison with each operand that may be text wrapped in `_number_like`."""
    first, *others = children_of(node)
    if node["type"] in _EQUALITIES:
        return {**node, "left": _number_like(first, others[0]), "right": _number_like(others[0], first)}
    if function_of(node) == "nullif":
        is_equal = _equal(_from_template("_first"), others[0])
        return _from_template("[CASE WHEN a THEN NULL ELSE _first END FOR _first IN [b]][1]", a=is_equal, b=first)
    if all(other["class"] == "CONSTANT" for other in others):
        numbers = [other for kind in ("NUMERIC", "INTEGER") for other in others if _literal_kind(other) == kind]
        return {**node, "children": [_number_like(first, numbers[0]), *others]}
    any_equal = {**_from_template("a OR b"), "children": [_equal(first, other) for other in others]}
    any_equal = any_equal if len(others) > 1 else any_equal["children"][0]
    return any_equal if node["type"] == "COMPARE_IN" else _from_template("NOT a", a=any_equal)


def _equal(left: Node, right: Node) -> Node:
    return _from_template("a = b", a=_number_like(left, right), b=_number_like(right, left))


def _number_like(operand: Node, other: Node) -> Node:
    if not _may_mix(operand, other):
        return operand
    # A macro repeats its argument, so one inside another would grow exponentially unless it is bound once.
    if any(function_of(node) == "_number_like" for node in nodes_in(operand)):
        return _from_template("[_number_like(_text, b) FOR _text IN [a]][1]", a=operand, b=other)
    return _from_template("_number_like(a, b)", a=operand, b=other)


def _is_zoned_cast(node: Node) -> bool:
    """Return whether a node casts anything but a constant to a timestamp with a time zone."""
    if node["class"] != "CAST" or node["child"]["class"] == "CONSTANT":
        return False
    return str(node.get("type_expr", {}).get("type_name")).upper() in ("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE")


def _is_slice(node: Node) -> bool:
    """Return whether a node takes a slice of a column, without a step."""
    if node["type"] != "ARRAY_SLICE" and (function_of(node) not in _SLICES or "schema" in node):
        return False
    operands = list(children_of(node))
    return len(operands) == 3 and column_of(operands[0]) is not None


def _item_by_item(node: Node) -> Node:
    items, first, last = children_of(node)
    # The parser spells a bound that is left out as an empty list.
    first = _from_template("1") if function_of(first) == "list_value" else first
    last = _from_template("-1") if function_of(last) == "list_value" else last
    return _from_template("_slice_of_shared(a, b, c)", a=items, b=first, c=last)


def _from_template(template: str, **nodes: Node) -> Node:
    """Return the tree of a template, with `nodes` in place of the columns of those names."""
    root = expression_of(parse(template))
    for node in nodes_in(root):
        if (name := column_of(node)) in nodes:
            _replace(node, nodes[str(name)])
    return root


def _replace(node: Node, other: Node) -> None:
    """Change a node in place. A named argument keeps its name."""
    alias = {"alias": node["alias"]} if "alias" in node else {}
    node.clear()
    node.update(other | alias)
