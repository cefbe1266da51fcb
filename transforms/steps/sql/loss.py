"""What a `derive` makes of a loss column, as far as its text tells. `pack` and the loaders pad by that."""

from collections.abc import Mapping

from recordmill.schemas.id_steps import NO_LABEL
from recordmill.transforms.steps.base.column import Lineage, Loss
from recordmill.transforms.steps.sql.tree import Node, children_of, expression_of, function_of, nodes_in, parse


def derived_lineage(text: str, reads: Mapping[str, Lineage]) -> Lineage:
    """Return the lineage of an expression that is more than a column's name."""
    losses = [each for each in reads.values() if each.loss]
    ids = next((each.ids for each in reads.values() if each.ids and each.ids.step == "tokenize"), None)
    if not (losses or ids):
        return Lineage(derived=True)
    root = expression_of(parse(text))
    if any(_is_no_label(branch) for node in nodes_in(root) for branch in _branches(node)):
        return Lineage(derived=True, fill=NO_LABEL, loss=Loss("labels", ids))
    if root["type"] == "ARRAY_SLICE" and (names := next(children_of(root)).get("column_names")):
        for name, sliced in reads.items():
            if sliced.loss and [name.casefold()] == [each.casefold() for each in names]:
                return Lineage(derived=True, fill=sliced.fill, loss=Loss(sliced.loss.form))
    if not losses:
        return Lineage(derived=True)
    only_masks = all(each.loss and each.loss.form in ("mask", "of mask") for each in losses)
    return Lineage(derived=True, loss=Loss("of mask" if only_masks and not ids else "of ids"))


def _branches(node: Node) -> list[Node]:
    """Return the values between which a CASE or an `if` chooses."""
    if node["class"] == "CASE":
        return [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    return list(children_of(node))[1:] if function_of(node) == "if" else []


def _is_no_label(node: Node) -> bool:
    return bool(node.get("literal") == {"kind": "INTEGER", "text": str(NO_LABEL)})
