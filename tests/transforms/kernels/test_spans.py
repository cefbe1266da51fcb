"""Spans against Python's bytes."""

import random

import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.spans import Spans, as_bytes


def spans(items):
    return Spans.of(pa.array(items, BINARY))


def test_a_span_outside_its_buffer_is_caught_by_the_tests_bounds_checks():
    outside = Spans(as_bytes(b"abc"), np.array([1]), np.array([400]))
    with pytest.raises(IndexError):
        outside.to_array()


def test_split_and_utf8_check_match_python():
    rng = random.Random(3)
    pieces = [b"a", b":", b"::", b"\xe4\xb8\xad", b"\xf0\x9f\x98\x80", b"x" * 40, b"\xff", b"\xed\xa0\x80", b"\xc0\x80"]
    pieces += [b"\xe4\xb8", b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf", b"\xc2\xa0"]
    items = [b"".join(rng.choices(pieces[: rng.choice([6, 13])], k=rng.randrange(12))) for _ in range(3000)]
    for separator in (b":", b"::", b"a:"):
        offsets, parts = spans(items).split(separator)
        found = pa.LargeListArray.from_arrays(offsets, parts.to_array(BINARY)).to_pylist()
        assert found == [item.split(separator) if item else [] for item in items]
    broken = [index for index, item in enumerate(items) if item.decode(errors="ignore").encode() != item]
    assert spans(items).not_utf8().tolist() == broken
