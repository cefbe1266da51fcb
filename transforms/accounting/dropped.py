"""A row that is dropped for matching another travels with the rejects, on two more sides of their exchange."""

import json
from collections.abc import Sequence

import pyarrow as pa

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.kernels.arrays import STRING, Indices, number_array

DROPPED, TEXTS = "dropped", "dropped texts"
"""The sides. `DROPPED` has each row's `position`, `step` and `match`. `TEXTS` has a few excerpts for the report."""
SHOWN = 5
"""The report shows so many pairs for each step."""
SIDES = ("row", "match")
PAIRS_FILE = "dropped-pairs.json"
"""The pairs wait for the report under this name, in the version's folder for work."""


def note_rows(counter: RowCounter, stage: Stage, positions: Indices, matches: Indices) -> None:
    """Keep the positions of some dropped rows, and of what they match. The caller counts them as filtered."""
    if len(positions):
        steps = pa.repeat(pa.scalar(json.dumps(stage.name), STRING), len(positions))
        columns = {"position": number_array(positions), "step": steps, "match": number_array(matches)}
        counter.rejects.tables.append((DROPPED, pa.table(columns)))


def note_text(counter: RowCounter, stage: Stage, pair: Sequence[int], side: str, position: int, text: str) -> None:
    """Offer the report one of the `SIDES` of a pair. It takes the pairs that sort first."""
    excerpt = json.dumps([stage.name, pair, side, position, text])
    # With one key, they all reach one worker.
    counter.rejects.tables.append((TEXTS, pa.table({"position": [0], "excerpt": pa.array([excerpt], STRING)})))
