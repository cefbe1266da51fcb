"""Find SQL that DuckDB runs without an error, but that never gives what its author meant."""

from recordmill.transforms.steps.sql.functions import SEED
from recordmill.transforms.steps.sql.tree import Node, children_of, column_of, function_of, nodes_in

_EXTRACTS = {"array_extract", "list_extract", "list_element"}
_HASHED_SEED = (
    "hash(_seed, ...) gives the same or related rows for every seed; use draw instead, as in `draw(user) < 0.1` for a "
    "tenth of the users, or `floor(draw(user) * n)` for one of n"
)
_INDEX_ZERO = "SQL counts from 1, so the index 0 finds nothing; write 1 for the first item, as in `items[1]`"


def find_mistake(root: Node) -> str | None:
    """Return what is wrong with an expression and what to write instead, or None."""
    for node in nodes_in(root):
        if function_of(node) == "hash" and any(SEED in (column_of(n), n.get("schema")) for n in nodes_in(node)):
            return _HASHED_SEED
        if _takes_item_zero(node):
            return _INDEX_ZERO
    return None


def _takes_item_zero(node: Node) -> bool:
    if not (_is_extract(node) or function_of(node) == "split_part"):
        return False
    operands = list(children_of(node))
    is_zero = any(index.get("literal") == {"kind": "INTEGER", "text": "0"} for index in operands[-1:])
    return is_zero and not (_is_extract(node) and _may_have_key_zero(operands[0]))


def _is_extract(node: Node) -> bool:
    return node["type"] == "ARRAY_EXTRACT" or function_of(node) in _EXTRACTS


def _may_have_key_zero(node: Node) -> bool:
    """Return whether a value is JSON, which counts from 0, or a map. Columns hold those as text and as lists."""
    if node["class"] == "CAST":
        return str(node.get("type_expr", {}).get("type_name")).upper() in ("JSON", "MAP")
    if _is_extract(node) or node["type"] == "STRUCT_EXTRACT":
        return any(map(_may_have_key_zero, children_of(node)))
    is_arrow = node["class"] == "LAMBDA"
    return is_arrow or function_of(node) in ("json", "json_extract", "to_json", "map", "map_concat", "map_from_entries")
