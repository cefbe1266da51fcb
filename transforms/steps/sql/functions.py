"""The SQL functions that depend on the spec: `draw`, `vocabulary_size` and `token_id`."""

import threading
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING, canonical, depth_of, leaf_type, number_array
from recordmill.transforms.kernels.hashing import hash_keys
from recordmill.transforms.rows.duckdb_queries import connection
from recordmill.transforms.rows.fingerprints import fingerprints, uniform

SEED = "_seed"
"""The column that holds the spec's seed."""
_SALT = 0x64726177
"""Keeps draws independent of the other uses of the seed."""
_local = threading.local()


def draw(seed: int, *arguments: pa.Array, decimal: str = ".") -> np.ndarray:
    """Return a number in [0, 1) for each row, from the seed and the values alone. No release may change it."""
    hashes = hash_keys(_SALT, (fingerprints(_without_decimals(column), decimal) for column in arguments))
    return uniform(seed, hashes)


def define_draw(seed: int, decimal: str) -> None:
    """Define `draw` with this seed on this thread's connection."""
    if getattr(_local, "settings", None) == (seed, decimal):
        return
    if hasattr(_local, "settings"):
        connection().remove_function("draw")

    def function(*arguments):  # type: ignore[no-untyped-def]  # DuckDB would read annotations as SQL types.
        return number_array(draw(seed, *map(canonical, arguments), decimal=decimal))

    connection().create_function("draw", function, None, "DOUBLE", type="arrow", null_handling="special")
    _local.settings = seed, decimal


def define_vocabulary_size(sizes: Mapping[str, int]) -> None:
    cases = " ".join(f"WHEN {_literal(name)} THEN {size}" for name, size in sizes.items())
    _define("vocabulary_size", f"(name) AS (CASE name {cases} END)::BIGINT")


def define_token_id(ids: Mapping[tuple[str, str], int]) -> None:
    """Define `token_id` with the id of each pair of a vocabulary and a token."""
    cases = " ".join(
        f"WHEN name = {_literal(name)} AND token = {_literal(token)} THEN {index}"
        for (name, token), index in ids.items()
    )
    _define("token_id", f"(name, token) AS (CASE {cases} END)::BIGINT")


def _define(name: str, definition: str) -> None:
    """Create a macro on this thread's connection, unless it already has this definition."""
    macros = vars(_local).setdefault("macros", {})
    if macros.get(name) != definition:
        connection().execute(f"CREATE OR REPLACE TEMP MACRO {name}{definition}").fetchall()
        macros[name] = definition


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _without_decimals(column: pa.Array) -> pa.Array:
    """Turn decimals, such as SQL's 1.50, into text, whose fingerprint is that of the number."""
    if not pa.types.is_decimal(leaf_type(column.type)):
        return column
    kind = STRING
    for _ in range(depth_of(column.type)):
        kind = pa.large_list(kind)
    return column.cast(kind)
