#!/usr/bin/env python3
"""How often `near_dedupe`, with its defaults, takes two texts of a known Jaccard index for duplicates."""

import random
import tempfile

import pyarrow as pa
from measure import print_header, print_row

from recordmill.pipeline import build

PAIRS = 5000
SHARED = {0.6: 120, 0.7: 140, 0.75: 150, 0.8: 160, 0.85: 170, 0.9: 180}
"""How many of a pair's 200 n-grams both texts have."""
LANGUAGES = {
    "Latin words": (" ", [f"{a}{b}{c}" for a in "bcdfghklmnprstvw" for b in "aeiou" for c in "bcdfghklmnprstvw"]),
    "Chinese characters": ("", [chr(point) for point in range(0x4E00, 0x4E00 + 3000)]),
}
SPEC = {"name": "pairs", "steps": [{"near_dedupe": {"from": "text"}}], "features": {"id": "int64"}}


def share_dropped(separator: str, words: list[str], shared: int) -> float:
    draw, texts = random.Random(shared), []
    for _ in range(PAIRS):
        whole, own = draw.sample(words, 204), (200 - shared) // 2
        texts += [separator.join(whole[:-own]), separator.join(whole[own:])]
    with tempfile.TemporaryDirectory() as output:
        manifest = build(SPEC, output, source=pa.table({"id": range(len(texts)), "text": texts})).manifest
    assert manifest is not None
    return manifest.rows.filtered / PAIRS


if __name__ == "__main__":
    print_header("Jaccard index", *map(str, SHARED))
    for language, (separator, words) in LANGUAGES.items():
        print_row(language, *(f"{share_dropped(separator, words, shared):.2%}" for shared in SHARED.values()))
