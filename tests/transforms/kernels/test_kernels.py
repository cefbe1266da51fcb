"""The shared kernels against NumPy, Python and google-crc32c."""

import math
import os
import random
import struct
import subprocess
import sys
from decimal import Decimal

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.kernels import crc
from recordmill.transforms.kernels.arrays import BINARY, STRING, canonical
from recordmill.transforms.kernels.hashing import hash_values
from recordmill.transforms.kernels.sorting import sort_keys, sort_order
from recordmill.transforms.kernels.spans import Spans, as_bytes
from recordmill.transforms.rows.cells.numbers import parse_numbers


def spans(items):
    return Spans.of(pa.array(items, BINARY))


def test_tests_run_with_bounds_checks():
    outside = Spans(as_bytes(b"abc"), np.array([1]), np.array([400]))
    with pytest.raises(IndexError):
        outside.to_array()


def test_crc_matches_google():
    rng = random.Random(1)
    for size in [*range(40), 1000, 70_001]:
        data, cut = rng.randbytes(size), rng.randint(0, size)
        assert crc.crc32c(as_bytes(data[cut:]), crc.crc32c(as_bytes(data[:cut]), 0)) == google_crc32c.value(data)


def test_table_crc_for_processors_without_the_instruction(tmp_path):
    """Numba's generic processor has no SSE 4.2, so the kernel is compiled from the tables, as it is on Arm."""
    code = (
        "from recordmill.transforms.kernels import crc; from recordmill.transforms.kernels.spans import as_bytes\n"
        "assert crc._advance is crc._table_crc32c\n"
        "data = as_bytes(open(0, 'rb').read())\n"
        "print(*(crc.crc32c(data[end // 3 : end], crc.crc32c(data[: end // 3], 0)) for end in range(len(data))))"
    )
    data = random.Random(2).randbytes(2000)
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", code], input=data, env=environment)
    assert list(map(int, found.split())) == [google_crc32c.value(data[:end]) for end in range(len(data))]


@pytest.mark.parametrize("seed", range(12))
def test_sort_order_matches_lexsort(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([0, 1, 17, 300, 20_000]))
    kinds = [
        rng.integers(0, 3, rows),
        rng.integers(-(2**63), 2**63 - 1, rows, endpoint=True),
        rng.choice([-(2**63), 2**63 - 1, 0, -1], rows),
        2 ** rng.integers(0, 62, rows),
        rng.integers(0, 1000, rows),
    ]
    keys = [kinds[index] for index in rng.permutation(5)[: rng.integers(1, 4)]]
    assert sort_order(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@pytest.mark.parametrize(
    "values", [[2.5, None, -math.inf, 0.0, -1e-300, 7.0], ["b", None, "é", "", "Z"], [3, None, -9], [True, False, None]]
)
def test_sort_keys_put_nulls_last(values):
    order = sort_order(*sort_keys(canonical(pa.array(values))))
    assert [values[index] for index in order] == [*sorted(v for v in values if v is not None), None]


def test_text_sorts_by_its_bytes():
    rng = random.Random(8)
    texts = [b"x" * rng.choice([0, 7, 22]) + bytes(rng.choices(b"\0a\xff", k=rng.randrange(6))) for _ in range(3000)]
    order = sort_order(*sort_keys(pa.array(texts, BINARY)))
    assert order.tolist() == sorted(range(len(texts)), key=texts.__getitem__)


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


def number_texts(rng, count):
    def digits(most):
        return "".join(rng.choices(rng.choice(["0123456789", "09", "0"]), k=rng.randint(0, most)))

    for _ in range(count):
        text = rng.choice(["", "", "-", "+"]) + digits(rng.choice([3, 9, 22]))
        text += rng.choice(["", f".{digits(rng.choice([3, 22]))}"])
        text += rng.choice(["", "", f"{rng.choice('eE')}{rng.choice(['', '-', '+'])}{digits(2)}"])
        if rng.random() < 0.1:
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(" -.ex/:") + text[at:]
        yield text
    for edge in (2**63, 2**53, 10**18, 10**19, 2**64):
        for value in range(edge - 2, edge + 3):
            yield from (
                f"{sign}{value}{tail}" for sign in ("", "-") for tail in ("", ".0", ".5", "0e-1", "1e-1", ".01")
            )


def python_number(text):
    try:
        return Decimal(text.strip()) if " " not in text.strip() else None
    except ArithmeticError:
        return None


def test_integers_are_exact():
    texts = list(number_texts(random.Random(4), 20_000))
    values, faults = parse_numbers(spans(texts), "int64")
    faulty = {row for fault in faults for row in fault.rows.tolist()}
    for row, (text, value) in enumerate(zip(texts, values.to_pylist(), strict=True)):
        exact = python_number(text)
        expected = int(exact) if exact is not None and -(2**63) <= exact < 2**63 and exact == int(exact) else None
        assert (value, row in faulty) == (expected, expected is None and bool(text.strip())), text


@pytest.mark.parametrize(("kind", "decimal"), [("float64", "."), ("float32", "."), ("float64", ",")])
def test_floats_equal_pythons(kind, decimal):
    texts = [*number_texts(random.Random(5), 20_000), "1e400", "1e-400", "3.4028235e38", "3.4028236e38", "-0"]
    values, faults = parse_numbers(spans([text.replace(".", decimal) for text in texts]), kind, decimal)
    faulty = {row for fault in faults for row in fault.rows.tolist()}
    for row, (text, value) in enumerate(zip(texts, values.to_pylist(), strict=True)):
        with np.errstate(over="ignore"):
            expected = math.inf if python_number(text) is None else float(np.dtype(kind).type(float(text)))
        if math.isinf(expected):
            assert (value, row in faulty) == (None, bool(text.strip())), text
        else:
            assert struct.pack("d", value) == struct.pack("d", expected), text


def test_number_parsers_survive_any_bytes():
    rng = random.Random(6)
    items = [bytes(rng.choices(b"0123456789.-+eE naifNT\0\xff", k=rng.randrange(20))) for _ in range(5000)]
    for kind in ("int64", "float32"):
        for tail in range(20):
            values, _ = parse_numbers(spans(items[tail * 250 : tail * 250 + 250]), kind)
            assert len(values) == 250


def test_hashes_never_change():
    """Splits follow from these, and new data or a new release must not move an old row."""
    columns = [pa.array([7]), pa.array([1.5]), pa.array(["héllo, a longer text"], STRING), pa.array([[1, 2]])]
    assert [int(hash_values(canonical(column))[0]) for column in columns] == [
        868518993121257131,
        4278724370624830580,
        5751283611275331220,
        -6908600930098837428,
    ]


def test_equal_numbers_hash_alike_whatever_their_type():
    hashes = [hash_values(pa.array([0, 3, None], kind)).tolist() for kind in (pa.int8(), pa.int64(), pa.float32())]
    assert hashes[0] == hashes[1] == hashes[2]
    assert len(set(hashes[0])) == 3
