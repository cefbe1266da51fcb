"""Infer the `ColumnInfo` of a derived column from its SQL. `pack` and the loaders choose their padding by it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.steps.base.column import Column, ColumnInfo, Loss
from recordmill.transforms.steps.sql.tree import Node, children_of, function_of, nodes_in, read_only_tree

_PICKING = {"ARRAY_SLICE", "ARRAY_EXTRACT", "flatten", "filter"} | {
    f"{prefix}_{name}"
    for prefix in ("list", "array")
    for name in ("distinct", "extract", "filter", "reverse", "reverse_sort", "select", "slice", "sort", "where")
}
"""The operations whose values all come from their first operand."""
_JOINING = {"OPERATOR_COALESCE", "||", "list_value"} | {
    f"{prefix}_{name}" for prefix in ("list", "array") for name in ("append", "cat", "concat", "prepend")
}


def infer_info(text: str, columns: Sequence[Column]) -> ColumnInfo:
    """Return the info of an expression that reads `columns`, and is more than a column's name."""
    reads = {column.name: column.info for column in columns}
    return _add_vocabulary(_loss_info(text, reads), text, reads)


def _loss_info(text: str, reads: Mapping[str, ColumnInfo]) -> ColumnInfo:
    """Return whether an expression makes a loss column, as far as its text shows, and what pads that column."""
    losses = [each for each in reads.values() if each.loss]
    ids = next((each.ids for each in reads.values() if each.ids and each.ids.step == "tokenize"), None)
    if not (losses or ids):
        return ColumnInfo()
    root = read_only_tree(text)
    if any(_is_no_label(branch) for node in nodes_in(root) for branch in _branches(node)):
        return ColumnInfo(fill=NO_LABEL, loss=Loss("labels", ids))
    if root["type"] == "ARRAY_SLICE" and (names := next(children_of(root)).get("column_names")):
        for name, sliced in reads.items():
            if sliced.loss and [name.casefold()] == [each.casefold() for each in names]:
                return ColumnInfo(fill=sliced.fill, loss=Loss(sliced.loss.form))
    if not losses:
        return ColumnInfo()
    only_masks = all(each.loss and each.loss.form in ("mask", "of mask") for each in losses)
    return ColumnInfo(loss=Loss("of mask" if only_masks and not ids else "of ids"))


def _branches(node: Node) -> list[Node]:
    """Return the values between which a CASE or an `if` chooses."""
    if node["class"] == "CASE":
        return [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    return list(children_of(node))[1:] if function_of(node) == "if" else []


def _is_no_label(node: Node) -> bool:
    return bool(node.get("literal") == {"kind": "INTEGER", "text": str(NO_LABEL)})


def _add_vocabulary(info: ColumnInfo, text: str, reads: Mapping[str, ColumnInfo]) -> ColumnInfo:
    """Add the vocabulary and the fill that all of an expression's values share, so that no real id pads them.

    Ids are followed through SQL that only picks, joins or reorders them.
    """
    if not any(each.vocabulary or each.fill is not None for each in reads.values()):
        return info
    found = list(_value_sources(read_only_tree(text), {name.casefold(): each for name, each in reads.items()}))
    vocabularies, fills = {each.vocabulary for each in found}, {each.fill for each in found}
    if len(vocabularies) == 1:
        info = replace(info, vocabulary=vocabularies.pop())
    return replace(info, fill=fills.pop()) if len(fills) == 1 and info.fill is None else info


def _value_sources(root: Node, columns: Mapping[str, ColumnInfo]) -> Iterator[ColumnInfo]:
    """Yield the info of each column or subexpression that an expression's values may come from."""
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
            nodes += _branches(node)
        elif operation in _PICKING or operation in _JOINING:
            nodes += operands[:1] if operation in _PICKING else operands
        elif node.get("literal", {}).get("kind") != "NULL_LITERAL":
            yield ColumnInfo()
