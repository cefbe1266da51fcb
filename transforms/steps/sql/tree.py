"""Parse SQL into DuckDB's JSON syntax tree, walk that tree, and turn it back into SQL."""

import functools
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

from recordmill.transforms.rows.duckdb_queries import connection

Node = dict[str, Any]

_MAX_DEPTH = 100
"""This many levels of JSON are well within what DuckDB reads back."""
_SELF_CONTAINED = {"FUNCTION", "CASE", "CAST", "COMPARISON", "CONJUNCTION", "OPERATOR"}


def parse(text: str) -> Node:
    """Return the tree of `SELECT text`, or one with an `error`. A very deep one raises `RecursionError`."""
    query = "SELECT json_serialize_sql($1, skip_null := true, skip_empty := true)"
    return json.loads(connection().execute(query, [f"SELECT {text}\n"]).fetchall()[0][0])


def expression_of(tree: Node) -> Node:
    return tree["statements"][0]["node"]["select_list"][0]


@functools.lru_cache(maxsize=4096)
def read_only_tree(text: str) -> Node:
    """Return the root of a valid expression. The planner asks for it several times, so callers must not change it."""
    return expression_of(parse(text))


def to_sql(root: Node) -> str:
    """Return the text of an expression. DuckDB takes only shallow trees, so deep parts are written on their own."""
    subtrees: dict[str, str] = {}
    prefix = f"_part_{uuid.uuid4().hex}_"

    def shallow(value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [shallow(each, depth + 1) for each in value]
        if not isinstance(value, dict):
            return value
        if depth > _MAX_DEPTH and value.get("class") in _SELF_CONTAINED and "alias" not in value:
            name = f"{prefix}{len(subtrees)}_"
            subtrees[name] = f"({to_sql(value)})"
            return expression_of(parse(name))
        return {key: shallow(each, depth + 1) for key, each in value.items()}

    tree = parse("1")
    tree["statements"][0]["node"]["select_list"] = [shallow(root, 0)]
    select = connection().execute("SELECT json_deserialize_sql($1)", [json.dumps(tree)]).fetchall()[0][0]
    return re.sub(rf"{prefix}\d+_", lambda found: subtrees[found[0]], str(select).removeprefix("SELECT "))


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
    """Return the column's name if a node is just a column, and otherwise None."""
    return node["column_names"][0] if node["class"] == "COLUMN_REF" and len(node["column_names"]) == 1 else None
