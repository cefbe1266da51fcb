"""DuckDB runs here, closed off from files and extensions. It is imported on first use, since many specs have no SQL."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import canonical

_SETTINGS = {
    "threads": 1,
    "async_threads": 0,  # A forked child, such as a data loader's worker, would crash on waiting for these threads.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "arrow_large_buffer_size": True,
}
_MACROS = {
    "url_decode_bytes": r"(text) AS replace(replace(encode(text)::VARCHAR, '+', ' '), '%', '\x')::BLOB",
    "segments": """(items, size) AS [
        [[_items[_first + _at] FOR _at IN range(size)] FOR _first IN range(1, len(_items) - size + 2, size)]
        FOR _items IN [items] IF size > 0][1]""",
    "mean_vector": """(vectors) AS [
        [list_avg([_one[_at] FOR _one IN _all]) FOR _at IN range(1, len(_all[1]) + 1)]
        FOR _all IN [vectors] IF list_bool_and([coalesce(len(_one) = len(_all[1]), false) FOR _one IN _all])][1]""",
    "multi_hot": """(ids, size) AS [
        [list_contains(_ids, _id)::BIGINT FOR _id IN range(size)]
        FOR _ids IN [ids] IF len([1 FOR _id IN _ids IF _id IS NULL OR _id NOT BETWEEN 0 AND size - 1]) = 0][1]""",
    "_number_like": """(text VARCHAR, other HUGEINT) AS CASE
            WHEN text IS NULL THEN NULL
            WHEN other IS NULL THEN 0
            WHEN TRY_CAST(text AS DOUBLE) IS NULL THEN text::BIGINT
            WHEN text::DOUBLE = trunc(text::DOUBLE) AND TRY_CAST(text AS HUGEINT) IS NOT NULL
            THEN TRY_CAST(text AS HUGEINT)
            ELSE -170141183460469231731687303715884105727::HUGEINT END,
        (text VARCHAR, other FLOAT) AS CASE WHEN other IS NULL AND text IS NOT NULL THEN 0 ELSE text::FLOAT END,
        (text VARCHAR, other DOUBLE) AS CASE WHEN other IS NULL AND text IS NOT NULL THEN 0 ELSE text::DOUBLE END,
        (value, other) AS value""",
    "_slice_of_shared": """(items VARCHAR, first, last) AS items[first:last],
        (items BLOB, first, last) AS items[first:last],
        (items, first, last) AS CASE WHEN items IS NOT NULL AND first IS NOT NULL AND last IS NOT NULL THEN [
            items[_at] FOR _at IN range(
                greatest(if(first::BIGINT < 0, len(items) + first::BIGINT + 1, first::BIGINT), 1),
                least(if(last::BIGINT < 0, len(items) + last::BIGINT + 1, last::BIGINT), len(items)) + 1)] END""",
}
"""Functions beyond DuckDB's own. Each gives NULL where it has no answer, and is created when a query first names it.

DuckDB would evaluate an argument anew for each item, so `FOR _x IN [x]` binds it once. It would also copy a whole list
for each slice of it, so items are picked one by one.

Those that start with an underscore are put in by `steps/sql/rewriting.py`, which says why.
"""
_local = threading.local()


class DuckError(Exception):
    """A query failed. `static` says that it would have failed on any rows of those types."""

    def __init__(self, message: str, static: bool) -> None:
        super().__init__(message)
        self.static = static


def connection() -> Any:
    """Return this thread's connection."""
    if not hasattr(_local, "connection"):
        import duckdb

        _local.connection, _local.macros = duckdb.connect(config=dict(_SETTINGS)), set()
        _local.connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'").fetchall()
    return _local.connection


def query(expression: str, columns: Mapping[str, pa.Array], parameters: Sequence[Any] = ()) -> pa.Array:
    """Return the value of an expression for each row of the columns, of which there is at least one."""
    return query_several([expression], columns, parameters)[0]


def query_several(
    expressions: Sequence[str], columns: Mapping[str, pa.Array], parameters: Sequence[Any] = ()
) -> list[pa.Array]:
    """Return the values of some expressions from one query, which costs little more than that of one."""
    import duckdb

    database, selected = connection(), ", ".join(f"(\n{expression}\n)" for expression in expressions)
    for name in _MACROS.keys() - _local.macros:
        if name in selected.lower():
            database.execute(f"CREATE TEMP MACRO {name}{_MACROS[name]}").fetchall()
            _local.macros.add(name)
    if "log1p" not in _local.macros and "log1p" in selected.lower():
        database.create_function("log1p", _log1p, ["DOUBLE"], "DOUBLE", type="arrow")
        _local.macros.add("log1p")
    try:
        database.register("rows", pa.table(dict(columns)))
        relation = database.sql(f"SELECT {selected} FROM rows", params=list(parameters))
        kinds, result = [kind.id for kind in relation.types], relation.to_arrow_table()
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        static = isinstance(error, duckdb.BinderException | duckdb.CatalogException | duckdb.ParserException)
        raise DuckError(str(error), static) from None
    finally:
        database.unregister("rows")
    for kind, column in zip(kinds, result.columns, strict=True):
        if kind == "uhugeint" and pc.any(pc.less(column, pa.scalar(0, column.type))).as_py():
            message = "a UHUGEINT of 2^127 or more would wrap; cast it to VARCHAR, or take a remainder"
            raise DuckError(message, static=True)
    return [canonical(column) for column in result.columns]


def describe_error(error: Exception) -> str:
    """Return the first line of DuckDB's message, which goes on to quote our own query."""
    return str(error).strip().splitlines()[0][:300]


def _log1p(values):  # type: ignore[no-untyped-def]  # DuckDB would read annotations as SQL types.
    """DuckDB has no such function, and a macro that kept the digits of small numbers would be slow to plan."""
    return pc.log1p(values)
