"""A syntax tree tells which fields an expression names. An object that goes anywhere else is used whole."""

import re
from collections.abc import Mapping, Sequence

from recordmill.transforms.steps.base.column import Column
from recordmill.transforms.steps.base.fields import NO_PATHS, FieldTrace, Paths
from recordmill.transforms.steps.sql.tree import (
    Node,
    children_of,
    function_of,
    nodes_in,
    read_only_tree,
)
from recordmill.transforms.steps.sql.written_json import makes_json

_EXTRACTS = {"array_extract", "struct_extract", "list_extract", "list_element"}
_JSON_EXTRACTS = {"->>", "json_extract", "json_extract_string"}
_SLICES = {"array_slice", "list_slice", "list_reverse", "array_reverse", "flatten"}
_GATHERS = {"operator_coalesce", "list_value", "list_pack", "list_concat", "list_cat", "array_concat", "array_cat"}
_GLANCES = {"operator_is_null", "operator_is_not_null", "len", "length", "array_length"}
_MAPS = {"list_transform", "array_transform", "list_apply", "array_apply", "apply"}
_FILTERS = {"list_filter", "array_filter", "filter"}
_BUILDS = re.compile(r"(list|array|struct)_(?!to_)\w+|\|\|")
"""The functions whose result may hold their operands' objects."""


def trace_expression(text: str, columns: Sequence[Column], trace: FieldTrace) -> Paths:
    """Record the fields that an expression reads of its columns, and return the paths that its value may be."""
    return _value(read_only_tree(text), {column.name.casefold(): column.paths for column in columns}, trace)


def _value(node: Node, scope: Mapping[str, Paths], trace: FieldTrace) -> Paths:
    if node["class"] == "COLUMN_REF":
        return trace.below(scope.get(node["column_names"][0].casefold(), NO_PATHS), node["column_names"][1:])
    if node["class"] == "CASE":
        for check in node["case_checks"]:
            trace.use_whole(_value(check["when_expr"], scope, trace))
        results = [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
        return NO_PATHS.union(*(_value(result, scope, trace) for result in results))
    operands = list(children_of(node))
    action = function_of(node) or node["type"].lower()
    # In `a.b.lower()` the first operand stands where a schema's name would.
    receiver = node.get("qualified_name", {}).get("path", [])[:-1]
    if receiver and receiver[0].casefold() in scope:
        operands.insert(0, {"class": "COLUMN_REF", "column_names": receiver})
    if not operands:
        return NO_PATHS
    first, rest = _value(operands[0], scope, trace), operands[1:]
    if action in _JSON_EXTRACTS and len(rest) == 1 and (key := _text_of(rest[0])) and key.isidentifier():
        trace.use_whole(frozenset((*path, key) for path in first))
        return NO_PATHS
    if action == "if":
        return NO_PATHS.union(*(_value(operand, scope, trace) for operand in rest))
    if action in _GATHERS:
        return first.union(*(_value(operand, scope, trace) for operand in rest))
    if action in _MAPS | _FILTERS and len(rest) == 1 and rest[0]["class"] == "LAMBDA":
        parameters = [each["column_names"][0] for each in nodes_in(rest[0]["lhs"]) if "column_names" in each]
        bound = dict.fromkeys(map(str.casefold, parameters), NO_PATHS) | {parameters[0].casefold(): first}
        result = _value(rest[0]["expr"], {**scope, **bound}, trace)
        return result if action in _MAPS else first
    others = [_value(operand, scope, trace) for operand in rest]
    trace.use_whole(*others)
    if action in _EXTRACTS and len(rest) == 1:
        if (field := _text_of(rest[0])) is not None:
            return trace.below(first, [field])
        if all(_text_of(each) is None for each in nodes_in(rest[0])):
            return first
    if action in _SLICES:
        return first
    if action in _GLANCES:
        return NO_PATHS
    gathered = trace.gathered(first, *others)
    return gathered if _BUILDS.fullmatch(action) or makes_json(node) else NO_PATHS


def _text_of(node: Node) -> str | None:
    literal = node.get("literal", {})
    return literal.get("text", "") if literal.get("kind") == "STRING" else None
