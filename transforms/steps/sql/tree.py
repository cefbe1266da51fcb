"""DuckDB gives the syntax tree of an expression as JSON, and turns such a tree back into SQL."""

import json
from collections.abc import Iterator
from typing import Any

from recordmill.transforms.rows.duck import connection

Node = dict[str, Any]


def parse(text: str) -> Node:
    """Return the tree of `SELECT text`, or one with an `error`. A very deep one raises `RecursionError`."""
    query = "SELECT json_serialize_sql($1, skip_null := true, skip_empty := true)"
    return json.loads(connection().execute(query, [f"SELECT {text}\n"]).fetchall()[0][0])


def expression_of(tree: Node) -> Node:
    return tree["statements"][0]["node"]["select_list"][0]


def to_sql(tree: Node) -> str:
    """Return the expression in a tree that `parse` gave."""
    select = connection().execute("SELECT json_deserialize_sql($1)", [json.dumps(tree)]).fetchall()[0][0]
    return str(select).removeprefix("SELECT ")


def children_of(value: Any) -> Iterator[Node]:
    """Yield the expressions directly below a node."""
    if not isinstance(value, dict | list):
        return
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, dict) and "class" in child:
            yield child
        else:
            yield from children_of(child)


def nodes_in(root: Node) -> list[Node]:
    """Return a node and all those below it, each after its parent."""
    nodes = [root]
    for node in nodes:
        nodes += children_of(node)
    return nodes


def function_of(node: Node) -> str:
    """Return the name of the function that a node calls, in lower case, or the empty text."""
    return str(node.get("function_name", "")).lower()


def column_of(node: Node) -> str | None:
    """Return the column that a node is, if it is nothing more."""
    return node["column_names"][0] if node["class"] == "COLUMN_REF" and len(node["column_names"]) == 1 else None
