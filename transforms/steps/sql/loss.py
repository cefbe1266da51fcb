"""What a `derive` makes of a loss column, as far as its text tells. `pack` and the loaders pad by that."""

from collections.abc import Mapping

from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.steps.base.column import ColumnInfo, Loss
from recordmill.transforms.steps.sql.tree import (
    Node,
    children_of,
    function_of,
    nodes_in,
    read_only_tree,
)


def derived_info(text: str, reads: Mapping[str, ColumnInfo]) -> ColumnInfo:
    """Return the info of an expression that is more than a column's name."""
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
