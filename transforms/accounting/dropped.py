"""Recording of rows that were dropped for matching another row. They travel in the shuffle of the rejects."""

import json
from collections.abc import Sequence

import pyarrow as pa

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Stage
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array

DROPPED, EXCERPTS = "dropped", "dropped texts"
"""The shuffle tags. `DROPPED` has each row's `position`, `step` and `match`. `EXCERPTS` has texts for the report."""
PAIRS_SHOWN = 5
"""How many pairs the report shows for each step."""
PAIR_ROLES = ("row", "match")
"""The two roles in a pair: the dropped row, and what it matches."""
PAIRS_FILE = "dropped-pairs.json"
"""The file, in the version's work folder, from which the report reads the pairs."""


def record_rows(counter: RowCounter, stage: Stage, positions: Indices, matches: Indices) -> None:
    """Record the positions of dropped rows and of their matches. The caller counts the rows as filtered."""
    if len(positions):
        steps = pa.repeat(pa.scalar(json.dumps(stage.name), STRING), len(positions))
        columns = {"position": number_array(positions), "step": steps, "match": number_array(matches)}
        counter.rejects.tables.append((DROPPED, pa.table(columns)))


def record_excerpt(counter: RowCounter, stage: Stage, pair: Sequence[int], role: str, position: int, text: str) -> None:
    """Offer the report the text of one half of a pair.

    Args:
        counter: The worker's counter.
        stage: The step that dropped the row.
        pair: The pair's sort key. The report shows the pairs that sort first.
        role: One of `PAIR_ROLES`.
        position: Where the text came from.
        text: The excerpt.
    """
    excerpt = json.dumps([stage.name, pair, role, position, text])
    # They all have the same key, so that they reach one worker.
    counter.rejects.tables.append((EXCERPTS, pa.table({"position": [0], "excerpt": pa.array([excerpt], STRING)})))
