"""What an SQL expression reads and whether it is allowed, from DuckDB's own syntax tree."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from recordmill.transforms.rows.duck import connection

SEED = "_seed"
_CLOCK = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_VOLATILE = _CLOCK | {
    *("ago", "currval", "error", "gen_random_uuid", "get_current_time", "get_current_timestamp", "getenv", "nextval"),
    *("now", "random", "setseed", "setval", "sleep_ms", "stats", "today", "transaction_timestamp", "txid_current"),
    *("uuid", "uuidv4", "uuidv7", "vector_type", "version", "write_log"),
}
_VOLATILE_PREFIXES = ("current_", "pg_")
_REFUSED_CLASSES = {
    "SUBQUERY": "subqueries are not allowed",
    "WINDOW": "window functions are not allowed; use a `group` step and list functions",
    "STAR": "* and COLUMNS are not allowed; name the columns",
    "PARAMETER": "parameters are not allowed",
    "POSITIONAL_REFERENCE": "columns go by name, not by position",
}
_ORDERING = {"COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_GREATERTHANOREQUALTO"}
_ORDERING_FUNCTIONS = {"greatest", "least", "list_sort", "list_reverse_sort", "array_sort", "list_max", "list_min"}
_PLAIN_SELECT = {"type", "cte_map", "select_list", "from_table", "aggregate_handling"}


@dataclass
class Syntax:
    """`problem` is why the text cannot be used as SQL. It may still be the name of a column."""

    problem: str | None = None
    refs: list[str] = field(default_factory=list)
    ordered: list[str] = field(default_factory=list)
    """The columns whose values are compared by order."""
    vocabularies: list[str] = field(default_factory=list)
    seeded: bool = False


def analyse(text: str) -> Syntax:
    if text.isidentifier() and text.lower() not in {"true", "false", "null", SEED, *_CLOCK}:
        return Syntax(refs=[text])
    query = "SELECT json_serialize_sql($1, skip_null := true, skip_empty := true)"
    tree = json.loads(connection().execute(query, [f"SELECT {text}\n"]).fetchall()[0][0])
    if tree["error"]:
        return Syntax(f"not valid SQL: {tree['error_message'].splitlines()[0]}")
    select = tree["statements"][0]["node"]
    plain = len(tree["statements"]) == 1 and select.keys() <= _PLAIN_SELECT and not select["cte_map"]
    if not plain or select["from_table"]["type"] != "EMPTY" or len(select["select_list"]) != 1:
        return Syntax("give a single expression, without FROM, WHERE or a second statement")
    root = select["select_list"][0]
    if "alias" in root:
        return Syntax(
            f"SQL reads {root['alias']!r} as an alias, which is not allowed, and no column is named {text!r}; "
            "inside an expression, put a name with spaces in double quotes"
        )
    syntax = Syntax()
    _visit(root, frozenset(), syntax)
    syntax.refs = list(dict.fromkeys(syntax.refs))
    return syntax


def _children(value: Any) -> Iterator[dict[str, Any]]:
    """The expressions directly below a node."""
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(child, dict) and "class" in child:
            yield child
        else:
            yield from _children(child)


def _names(node: dict[str, Any]) -> set[str]:
    own = {node["column_names"][0].lower()} if node["class"] == "COLUMN_REF" else set()
    return own.union(*map(_names, _children(node)))


def _visit(node: dict[str, Any], bound: frozenset[str], syntax: Syntax) -> None:
    kind, function = node["class"], node.get("function_name", "").lower()
    children = list(_children(node))
    if kind in _REFUSED_CLASSES:
        syntax.problem = _REFUSED_CLASSES[kind]
        return
    if kind == "LAMBDA" and node["expr"]["class"] != "CONSTANT":  # `column -> 'key'` is JSON's arrow.
        _visit(node["expr"], bound | _names(node["lhs"]), syntax)
        return
    if kind == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
        return
    # In `text.lower()` the column stands where a schema's name would.
    name = node["column_names"][0] if kind == "COLUMN_REF" else node.get("catalog") or node.get("schema")
    volatile = function in _VOLATILE or function.startswith(_VOLATILE_PREFIXES)
    if volatile or (function == "age" and len(children) == 1) or (name or "").lower() in _CLOCK:
        syntax.problem = f"{function or name} may differ between runs; for randomness use hash(_seed, ...)"
    elif name == SEED:
        syntax.seeded = True
    elif name and name.lower() not in bound and (kind == "COLUMN_REF" or (kind == "FUNCTION" and name != "main")):
        syntax.refs.append(name)
    if function == "vocabulary_size":
        literal = children[0].get("literal", {}) if len(children) == 1 else {}
        if literal.get("kind") == "STRING":
            syntax.vocabularies.append(literal.get("text", ""))
        else:
            syntax.problem = "vocabulary_size takes a vocabulary's name in single quotes"
    if node["type"] in _ORDERING or kind == "BETWEEN" or function in _ORDERING_FUNCTIONS:
        operands = [child["column_names"][0] for child in children if child["class"] == "COLUMN_REF"]
        syntax.ordered += [operand for operand in operands if operand.lower() not in bound]
    for child in children:
        _visit(child, bound, syntax)
