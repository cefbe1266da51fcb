"""DuckDB, closed off from files and extensions. It is imported on first use, since many specs have no SQL."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from recordmill.transforms.kernels.arrays import canonical

_SETTINGS = {
    "threads": 1,
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "arrow_large_buffer_size": True,
}
_local = threading.local()


class DuckError(Exception):
    """A query failed. `static` says that it would have failed on any rows of those types."""

    def __init__(self, message: str, static: bool) -> None:
        super().__init__(message)
        self.static = static


def connection() -> Any:
    """This thread's connection."""
    if not hasattr(_local, "connection"):
        import duckdb

        _local.connection = duckdb.connect(config=dict(_SETTINGS))
        _local.connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'").fetchall()
    return _local.connection


def query(expression: str, columns: Mapping[str, pa.Array], parameters: Sequence[Any] = ()) -> pa.Array:
    """The value of an expression for each row of the columns, of which there is at least one."""
    import duckdb

    database = connection()
    try:
        database.register("rows", pa.table(dict(columns)))
        result = database.sql(f"SELECT (\n{expression}\n) FROM rows", params=list(parameters)).to_arrow_table()
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        static = isinstance(error, duckdb.BinderException | duckdb.CatalogException | duckdb.ParserException)
        raise DuckError(str(error), static) from None
    finally:
        database.unregister("rows")
    return canonical(result.column(0))


def describe_error(error: Exception) -> str:
    """The first line of DuckDB's message, which goes on to quote our own query."""
    return str(error).strip().splitlines()[0][:300]
