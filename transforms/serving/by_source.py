"""With several sources, each row is served by the recipe of the source that its `_source` names."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, unknown
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.transforms.serving.rows import GivenRows, RejectedRow

Served: TypeAlias = pa.Table | pa.Array


def serve_by_source(sources: list[str], rows: GivenRows, serve: Callable[[str, GivenRows], Served]) -> Served:
    """Call `serve` with each source's name and rows, and return the results in the order of all the rows."""
    names, results, order = _names(sources, rows), [], []
    for source in sources:
        chosen = [index for index, name in enumerate(names) if name == source]
        if not chosen:
            continue
        own = rows.take(chosen) if isinstance(rows, pa.Table) else [rows[index] for index in chosen]
        try:
            results.append(serve(source, own))
        except RejectedRow as error:
            raise RejectedRow(chosen[error.index], error.problem) from None
        order += chosen
    if len(results) == 1:
        return results[0]
    together = pa.concat_tables(results) if isinstance(results[0], pa.Table) else pa.concat_arrays(results)
    return together.take(np.argsort(order))


def _names(sources: list[str], rows: GivenRows) -> list[object]:
    if not isinstance(rows, pa.Table):
        names = [row.get(SOURCE_COLUMN) for row in rows]
    else:
        names = rows[SOURCE_COLUMN].to_pylist() if SOURCE_COLUMN in rows.column_names else [None] * len(rows)
    if len(sources) == 1:
        return [sources[0]] * len(names)
    for index, name in enumerate(names):
        if name is None:
            raise InputError(
                f"the dataset has several sources, so each row needs {SOURCE_COLUMN}, which says whose columns and "
                f"steps it has: one of {', '.join(sources)}"
            )
        if name not in sources:
            raise RejectedRow(index, unknown("source", str(name), sources))
    return names
