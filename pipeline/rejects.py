"""The commands that write no dataset read their rejects straight from a counter."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.write.rejects import keyed_rejects, reject_lines


def first_rejects(counter: RowCounter, names: Sequence[str], count: int | None) -> list[dict[str, Any]]:
    """Return the first rejects in source order, as a reject file holds them. `names` are those of the inputs."""
    bucket = Bucket.of(map(keyed_rejects, counter.rejects.tables))
    lines = (line for lines in reject_lines(bucket, names) for line in lines.split(b"\n")[:-1])
    return [json.loads(line) for line in islice(lines, count)]
