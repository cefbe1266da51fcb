"""Evaluation of SQL expressions in DuckDB, without access to files or extensions.

DuckDB is imported on first use, since many specs have no SQL.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.rows import batch as batches

_SETTINGS = {
    "threads": 1,
    "async_threads": 0,  # A forked child, such as a data loader's worker, would crash on waiting for these threads.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "arrow_large_buffer_size": True,
}
ZONE_ABBREVIATION = (
    r"(?i)(^|[^a-z/])(ACT|AET|AGT|ART|AST|BET|BST|CAT|CET|CNT|CST|CTT|EAT|ECT|EET|EST|HST|IET|IST|JST|MET|MIT|MST|NET"
    r"|NST|PLT|PNT|PRT|PST|SST|UCT|VST|WET)($|[^a-z0-9])"
)
"""Matches the abbreviations besides UTC and GMT that DuckDB reads. It takes BST for Dhaka, and PST for PDT in July."""
_IS_ABBREVIATED = f"regexp_matches(text, '{ZONE_ABBREVIATION}')"
_UNREADABLE = "'(an ambiguous zone; use an offset or a name such as Europe/London) ' || text"
_UNLESS_ABBREVIATED = f"if(contains(format::VARCHAR, '%Z') AND {_IS_ABBREVIATED}, {_UNREADABLE}, text)"
_STRPTIME = f"""(text, format VARCHAR) AS system.main.{{0}}({_UNLESS_ABBREVIATED}, replace(format, '%*Z', '%Z')),
    (text, format VARCHAR[]) AS system.main.{{0}}({_UNLESS_ABBREVIATED}, [replace(_f, '%*Z', '%Z') FOR _f IN format])"""
"""The body of a `strptime` macro that fails on a time zone abbreviation.

Datasets from before 0.3.0 are served with `%*Z` in place of `%Z`, which still accepts abbreviations.
"""
_MACROS = {
    "strptime": _STRPTIME.format("strptime"),
    "try_strptime": _STRPTIME.format("try_strptime"),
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
    "_with_sure_zone": f"(text VARCHAR) AS if({_IS_ABBREVIATED}, {_UNREADABLE}, text), (value) AS value",
    "_slice_of_shared": """(items VARCHAR, first, last) AS items[first:last],
        (items BLOB, first, last) AS items[first:last],
        (items, first, last) AS CASE WHEN items IS NOT NULL AND first IS NOT NULL AND last IS NOT NULL THEN [
            items[_at] FOR _at IN range(
                greatest(if(first::BIGINT < 0, len(items) + first::BIGINT + 1, first::BIGINT), 1),
                least(if(last::BIGINT < 0, len(items) + last::BIGINT + 1, last::BIGINT), len(items)) + 1)] END""",
}
"""SQL macros that add to DuckDB's functions or replace them. Each is created when a query first names it.

DuckDB would evaluate an argument again for each item, so `FOR _x IN [x]` binds it once. It would also copy a whole list
for each slice of it, so items are picked one by one.

`steps/sql/rewriting.py` inserts those that start with an underscore, and explains them.
"""
_TEXT, _NESTED = {"varchar", "blob", "bit"}, {"list", "array", "map", "struct", "union"}
_SAMPLE_ROWS, _CHUNK_ROWS = 8, 2048
_local = threading.local()


class DuckError(Exception):
    """A query failed."""


def connection() -> Any:
    """Return this thread's connection."""
    if not hasattr(_local, "connection"):
        import duckdb

        _local.connection, _local.macros = duckdb.connect(config=dict(_SETTINGS)), set()
        _local.connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'").fetchall()
    return _local.connection


def query(expression: str, columns: Mapping[str, pa.Array], parameters: Sequence[Any] = ()) -> pa.Array:
    """Evaluate an expression for each row. `columns` must not be empty, and `parameters` fill `$1`, `$2` and so on."""
    with _relation([expression], columns, parameters) as relation:
        return _columns_of(relation, relation.to_arrow_table())[0]


def query_first_rows(expressions: Sequence[str], columns: Mapping[str, pa.Array]) -> list[pa.Array]:
    """Evaluate expressions for as many leading rows as give a result of about one batch, which may be all.

    Several expressions in one query cost little more than one.
    """
    with _relation(expressions, columns) as relation:
        kinds = {kind.id for kind in relation.types}
        if len(next(iter(columns.values()))) <= _SAMPLE_ROWS or kinds.isdisjoint(_TEXT | _NESTED):
            return _columns_of(relation, relation.to_arrow_table())
        max_bytes = batches.BATCH_BYTES + sum(column.nbytes for column in columns.values())
        if kinds.isdisjoint(_NESTED):
            return _read_chunks(relation, max_bytes)
    # DuckDB computes a whole chunk at once, and one chunk of long lists may be too large, so measure a sample first.
    with _relation(expressions, {name: column[:_SAMPLE_ROWS] for name, column in columns.items()}) as relation:
        max_rows = _SAMPLE_ROWS * max_bytes // (relation.to_arrow_table().nbytes + 1) + 1
    if max_rows < _CHUNK_ROWS:
        columns = {name: column[:max_rows] for name, column in columns.items()}
    with _relation(expressions, columns) as relation:
        return _read_chunks(relation, max_bytes)


def _read_chunks(relation: Any, max_bytes: int) -> list[pa.Array]:
    """Read a query's result until it ends or exceeds `max_bytes`."""
    chunks, size = [], 0
    with relation.to_arrow_reader(_CHUNK_ROWS) as reader:
        for chunk in reader:
            chunks.append(chunk)
            size += chunk.get_total_buffer_size()
            if size > max_bytes:
                break
        return _columns_of(relation, pa.Table.from_batches(chunks, reader.schema))


@contextmanager
def _relation(
    expressions: Sequence[str], columns: Mapping[str, pa.Array], parameters: Sequence[Any] = ()
) -> Iterator[Any]:
    """Yield a query that has not run yet, and turn its errors into `DuckError`."""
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
        yield database.sql(f"SELECT {selected} FROM rows", params=list(parameters))
    except (duckdb.Error, pa.ArrowException, OSError, MemoryError) as error:
        raise DuckError(str(error) or "out of memory") from None
    finally:
        database.unregister("rows")


def _columns_of(relation: Any, result: pa.Table) -> list[pa.Array]:
    for kind, column in zip(relation.types, result.columns, strict=True):
        if kind.id == "uhugeint" and pc.any(pc.less(column, pa.scalar(0, column.type))).as_py():
            raise SpecError("a UHUGEINT of 2^127 or more would wrap; cast it to VARCHAR, or take a remainder")
    return [canonical(column) for column in result.columns]


def describe_error(error: Exception) -> str:
    """Return the first line of DuckDB's message. The rest quotes the generated query."""
    return str(error).strip().splitlines()[0][:300]


def _log1p(values):  # type: ignore[no-untyped-def]  # DuckDB would read annotations as SQL types.
    """Compute log(1 + x). DuckDB lacks it, and a macro that is accurate for small x would be slow to plan."""
    return pc.log1p(values)
