"""Follow a vocabulary's ids through SQL that only picks, joins or reorders them, so that no real id pads the result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from recordmill.transforms.steps.base.column import Lineage
from recordmill.transforms.steps.sql.tree import Node, children_of, expression_of, function_of, parse

_PICKING = {"ARRAY_SLICE", "ARRAY_EXTRACT", "flatten", "filter"} | {
    f"{prefix}_{name}"
    for prefix in ("list", "array")
    for name in ("distinct", "extract", "filter", "reverse", "reverse_sort", "select", "slice", "sort", "where")
}
"""These take values from their first operand only."""
_JOINING = {"OPERATOR_COALESCE", "||", "list_value"} | {
    f"{prefix}_{name}" for prefix in ("list", "array") for name in ("append", "cat", "concat", "prepend")
}


def with_kept_ids(lineage: Lineage, text: str, reads: Mapping[str, Lineage]) -> Lineage:
    """Give an expression's lineage the vocabulary and the fill that all its values have, if they have one."""
    if not any(each.vocabulary or each.fill is not None for each in reads.values()):
        return lineage
    found = list(_origins(expression_of(parse(text)), {name.casefold(): each for name, each in reads.items()}))
    vocabularies, fills = {each.vocabulary for each in found}, {each.fill for each in found}
    if len(vocabularies) == 1:
        lineage = replace(lineage, vocabulary=vocabularies.pop())
    return replace(lineage, fill=fills.pop()) if len(fills) == 1 and lineage.fill is None else lineage


def _origins(root: Node, columns: Mapping[str, Lineage]) -> Iterator[Lineage]:
    """Yield the lineage of each place that an expression's values may come from."""
    nodes = [root]
    for node in nodes:
        operation, operands = function_of(node) or node["type"], list(children_of(node))
        if node.get("schema", "main") != "main":  # As in `ids.list_reverse()`.
            operands.insert(0, {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [node["schema"]]})
        if operation == "COLUMN_REF":
            yield columns.get(".".join(node["column_names"]).casefold(), Lineage())
        elif operation == "token_id" and operands:
            yield Lineage(vocabulary=operands[0].get("literal", {}).get("text"))
        elif operation == "CASE_EXPR":
            nodes += [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
        elif operation in _PICKING or operation in _JOINING:
            nodes += operands[:1] if operation in _PICKING else operands
        elif node.get("literal", {}).get("kind") != "NULL_LITERAL":
            yield Lineage()
