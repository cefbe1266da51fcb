"""The hash table of tokens, against `collections.Counter`."""

import random
from collections import Counter

import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.table import TokenTable


def test_the_table_compares_whole_tokens():
    rng = random.Random(5)
    tokens = [
        b"prefix--"[: rng.choice([0, 8])] + bytes(rng.choices(b"\0a", k=rng.randrange(19))) for _ in range(30_000)
    ]
    table = TokenTable()
    table.add(Spans.of(pa.array(tokens[:20_000], BINARY)))
    counts = Counter(tokens[:20_000])
    assert dict(zip(table.tokens.view(BINARY).to_pylist(), table.values.tolist(), strict=True)) == counts
    assert table.lookup(Spans.of(pa.array(tokens, BINARY))).tolist() == [counts.get(token, -1) for token in tokens]
