"""Find the nested fields that an expression reads. An object that is used in any other way is used whole."""

import re
from collections.abc import Mapping, Sequence

from recordmill.transforms.steps.base.column import Column
from recordmill.transforms.steps.base.fields import NO_PATHS, FieldTrace, Paths
from recordmill.transforms.steps.sql.raw_json import makes_json
from recordmill.transforms.steps.sql.tree import Node, children_of, function_of, nodes_in, read_only_tree

_EXTRACTS = {"array_extract", "struct_extract", "list_extract", "list_element"}
_JSON_EXTRACTS = {"->>", "json_extract", "json_extract_string"}
_SLICES = {"array_slice", "list_slice", "list_reverse", "array_reverse", "flatten"}
_COMBINES = {"operator_coalesce", "list_value", "list_pack", "list_concat", "list_cat", "array_concat", "array_cat"}
_READS_NO_FIELDS = {"operator_is_null", "operator_is_not_null", "len", "length", "array_length"}
_MAPS = {"list_transform", "array_transform", "list_apply", "array_apply", "apply"}
_FILTERS = {"list_filter", "array_filter", "filter"}
_MAY_HOLD_OBJECTS = re.compile(r"(list|array|struct)_(?!to_)\w+|\|\|")
"""The functions whose result may hold their operands' objects."""


def trace_expression(text: str, columns: Sequence[Column], trace: FieldTrace) -> Paths:
    """Record the fields that an expression reads of its columns, and return the paths that its value may be."""
    return _trace(read_only_tree(text), {column.name.casefold(): column.paths for column in columns}, trace)


def _trace(node: Node, scope: Mapping[str, Paths], trace: FieldTrace) -> Paths:
    """Like `trace_expression`, for one node. `scope` has the paths of the columns and lambda parameters."""
    if node["class"] == "COLUMN_REF":
        return trace.below(scope.get(node["column_names"][0].casefold(), NO_PATHS), node["column_names"][1:])
    if node["class"] == "CASE":
        for check in node["case_checks"]:
            trace.use_whole(_trace(check["when_expr"], scope, trace))
        results = [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
        return NO_PATHS.union(*(_trace(result, scope, trace) for result in results))
    operands = list(children_of(node))
    operation = function_of(node) or node["type"].lower()
    # In `a.b.lower()` the first operand stands where a schema's name would.
    receiver = node.get("qualified_name", {}).get("path", [])[:-1]
    if receiver and receiver[0].casefold() in scope:
        operands.insert(0, {"class": "COLUMN_REF", "column_names": receiver})
    if not operands:
        return NO_PATHS
    first, rest = _trace(operands[0], scope, trace), operands[1:]
    if operation in _JSON_EXTRACTS and len(rest) == 1 and (key := _string_literal(rest[0])) and key.isidentifier():
        trace.use_whole(frozenset((*path, key) for path in first))
        return NO_PATHS
    if operation == "if":
        return NO_PATHS.union(*(_trace(operand, scope, trace) for operand in rest))
    if operation in _COMBINES:
        return first.union(*(_trace(operand, scope, trace) for operand in rest))
    if operation in _MAPS | _FILTERS and len(rest) == 1 and rest[0]["class"] == "LAMBDA":
        parameters = [each["column_names"][0] for each in nodes_in(rest[0]["lhs"]) if "column_names" in each]
        bound = dict.fromkeys(map(str.casefold, parameters), NO_PATHS) | {parameters[0].casefold(): first}
        result = _trace(rest[0]["expr"], {**scope, **bound}, trace)
        return result if operation in _MAPS else first
    others = [_trace(operand, scope, trace) for operand in rest]
    trace.use_whole(*others)
    if operation in _EXTRACTS and len(rest) == 1:
        if (field := _string_literal(rest[0])) is not None:
            return trace.below(first, [field])
        if all(_string_literal(each) is None for each in nodes_in(rest[0])):
            return first
    if operation in _SLICES:
        return first
    if operation in _READS_NO_FIELDS:
        return NO_PATHS
    gathered = trace.gathered(first, *others)
    return gathered if _MAY_HOLD_OBJECTS.fullmatch(operation) or makes_json(node) else NO_PATHS


def _string_literal(node: Node) -> str | None:
    literal = node.get("literal", {})
    return literal.get("text", "") if literal.get("kind") == "STRING" else None
