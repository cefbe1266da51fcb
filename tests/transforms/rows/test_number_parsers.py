"""The number parsers against Python's."""

import math
import random
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.numbers import parse_numbers


def spans(items):
    return Spans.of(pa.array(items, BINARY))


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
    values, row_errors = parse_numbers(spans(texts), "int64")
    faulty = {row for row_error in row_errors for row in row_error.rows.tolist()}
    for row, (text, value) in enumerate(zip(texts, values.to_pylist(), strict=True)):
        exact = python_number(text)
        expected = int(exact) if exact is not None and -(2**63) <= exact < 2**63 and exact == int(exact) else None
        assert (value, row in faulty) == (expected, expected is None and bool(text.strip())), text


@pytest.mark.parametrize(("kind", "decimal"), [("float64", "."), ("float32", "."), ("float64", ",")])
def test_floats_equal_pythons(kind, decimal):
    texts = [*number_texts(random.Random(5), 20_000), "1e400", "1e-400", "3.4028235e38", "3.4028236e38", "-0"]
    values, row_errors = parse_numbers(spans([text.replace(".", decimal) for text in texts]), kind, decimal)
    faulty = {row for row_error in row_errors for row in row_error.rows.tolist()}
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
