"""Rejects that are still in a ledger, for the commands that write no dataset."""

import json
from collections.abc import Sequence
from typing import Any

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.rows.batch import file_and_line


def first_rejects(counter: RowCounter, names: Sequence[str], count: int) -> list[dict[str, Any]]:
    """The first rejects in source order, as a reject file holds them. `names` are those of the inputs."""
    rows = (row for table in counter.rejects for row in table.sort_by("position")[:count].to_pylist())
    found = []
    for row in sorted(rows, key=lambda row: (row["position"], row["index"]))[:count]:
        file, line = file_and_line(row["position"])
        found.append({"file": names[file], "line": line, **json.loads(f"{{{row['detail']}}}")})
    return found
