"""Rejects that are still in a ledger, for the commands that write no dataset."""

import json
from collections.abc import Sequence
from typing import Any

from recordmill.transforms.batch import file_and_line
from recordmill.transforms.ledger import Ledger


def first_rejects(ledger: Ledger, names: Sequence[str], count: int) -> list[dict[str, Any]]:
    """The first rejects in source order, as a reject file holds them. `names` are those of the inputs."""
    rows = (row for table in ledger.rejects for row in table.sort_by("position")[:count].to_pylist())
    found = []
    for row in sorted(rows, key=lambda row: (row["position"], row["index"]))[:count]:
        file, line = file_and_line(row["position"])
        found.append({"file": names[file], "line": line, **json.loads(f"{{{row['detail']}}}")})
    return found
