"""Follow a vocabulary's ids through SQL that only picks, joins or reorders them, so that no real id pads the result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from recordmill.transforms.steps.base.column import ColumnInfo
from recordmill.transforms.steps.sql.tree import Node, children_of, function_of, read_only_tree

_PICKING = {"ARRAY_SLICE", "ARRAY_EXTRACT", "flatten", "filter"} | {
    f"{prefix}_{name}"
    for prefix in ("list", "array")
    for name in ("distinct", "extract", "filter", "reverse", "reverse_sort", "select", "slice", "sort", "where")
}
"""These take values from their first operand only."""
_JOINING = {"OPERATOR_COALESCE", "||", "list_value"} | {
    f"{prefix}_{name}" for prefix in ("list", "array") for name in ("append", "cat", "concat", "prepend")
}


def with_kept_ids(info: ColumnInfo, text: str, reads: Mapping[str, ColumnInfo]) -> ColumnInfo:
    """Give an expression's info the vocabulary and the fill that all its values have, if they have one."""
    if not any(each.vocabulary or each.fill is not None for each in reads.values()):
        return info
    found = list(_origins(read_only_tree(text), {name.casefold(): each for name, each in reads.items()}))
    vocabularies, fills = {each.vocabulary for each in found}, {each.fill for each in found}
    if len(vocabularies) == 1:
        info = replace(info, vocabulary=vocabularies.pop())
    return replace(info, fill=fills.pop()) if len(fills) == 1 and info.fill is None else info


def _origins(root: Node, columns: Mapping[str, ColumnInfo]) -> Iterator[ColumnInfo]:
    """Yield the info of each place that an expression's values may come from."""
    nodes = [root]
    for node in nodes:
        operation, operands = function_of(node) or node["type"], list(children_of(node))
        if node.get("schema", "main") != "main":  # As in `ids.list_reverse()`.
            operands.insert(0, {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [node["schema"]]})
        if operation == "COLUMN_REF":
            yield columns.get(".".join(node["column_names"]).casefold(), ColumnInfo())
        elif operation == "token_id" and operands:
            yield ColumnInfo(vocabulary=operands[0].get("literal", {}).get("text"))
        elif operation == "CASE_EXPR":
            nodes += [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
        elif operation in _PICKING or operation in _JOINING:
            nodes += operands[:1] if operation in _PICKING else operands
        elif node.get("literal", {}).get("kind") != "NULL_LITERAL":
            yield ColumnInfo()
