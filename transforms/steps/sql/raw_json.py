"""Make SQL's `to_json` return a chat's objects as the source wrote them, and not as their typed fields."""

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


def rewrite_to_json(sql: str) -> str:
    """Rewrite SQL over columns that carry raw JSON, and define the function that it then calls."""
    rewritten = _wrap_json_calls(sql)
    if rewritten != sql and not hasattr(_local, "is_defined"):
        connection().create_function(_FUNCTION, _as_written, ["VARCHAR"], "VARCHAR")
        _local.is_defined = True
    return rewritten


@functools.lru_cache(maxsize=256)
def _wrap_json_calls(sql: str) -> str:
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
    restored = _restore_objects(value)
    return text if restored == value else json.dumps(restored, ensure_ascii=False, separators=(",", ":"))


def _restore_objects(value: Any) -> Any:
    """Replace each object that carries its raw JSON by what that holds. Other objects keep their nulls."""
    if isinstance(value, list):
        return [_restore_objects(item) for item in value]
    if not isinstance(value, dict) or RAW_JSON in value:
        return restore_raw_json(value)
    return {key: _restore_objects(item) for key, item in value.items()}
