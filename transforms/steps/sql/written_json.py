"""SQL's `to_json` gives a chat's objects as they were written, and not the fields in which they travel."""

import functools
import json
import threading
from typing import Any

from recordmill.transforms.kernels.arrays import RAW_JSON
from recordmill.transforms.rows.duckdb_queries import connection
from recordmill.transforms.rows.raw_json import parse_json_or_text, restore_raw_json
from recordmill.transforms.steps.sql.tree import Node, expression_of, function_of, nodes_in, parse, to_sql

_FUNCTION = "_as_written"
_MAKE_JSON = {"to_json", "json_quote", "array_to_json", "row_to_json", "json_object", "json_array"}
_local = threading.local()


def with_written_json(sql: str) -> str:
    """Return the SQL for columns whose objects carry their text, and define the function that it calls."""
    rewritten = _rewritten(sql)
    if rewritten != sql and not hasattr(_local, "is_defined"):
        connection().create_function(_FUNCTION, _as_written, ["VARCHAR"], "VARCHAR")
        _local.is_defined = True
    return rewritten


@functools.lru_cache(maxsize=256)
def _rewritten(sql: str) -> str:
    if "json" not in sql.lower():
        return sql
    root = expression_of(parse(sql))
    makers = list(filter(makes_json, nodes_in(root)))
    for node in makers:
        outer = expression_of(parse(f"{_FUNCTION}(a::VARCHAR)::JSON"))
        [hole] = (each for each in nodes_in(outer) if each["class"] == "COLUMN_REF")
        hole.clear()
        hole.update(node)
        node.clear()
        node.update(outer | ({"alias": hole.pop("alias")} if "alias" in hole else {}))
    return to_sql(root) if makers else sql


def makes_json(node: Node) -> bool:
    is_cast = node["class"] == "CAST" and str(node.get("type_expr", {}).get("type_name")).upper() == "JSON"
    return is_cast or function_of(node) in _MAKE_JSON


def _as_written(text):  # type: ignore[no-untyped-def]  # DuckDB would read annotations as SQL types.
    value = parse_json_or_text(text)
    restored = _without_texts(value)
    return text if restored == value else json.dumps(restored, ensure_ascii=False, separators=(",", ":"))


def _without_texts(value: Any) -> Any:
    """Return a value in which each object that carries its text is as written. Other objects keep their nulls."""
    if isinstance(value, list):
        return [_without_texts(item) for item in value]
    if not isinstance(value, dict) or RAW_JSON in value:
        return restore_raw_json(value)
    return {key: _without_texts(item) for key, item in value.items()}
