"""The kernel that reads pickled lists of numbers, against the unpickler."""

import pickle
import random

import pytest

from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.sources.formats.pickle.numbers import read_numbers


def sample(rng, sizes):
    floating = rng.random() < 0.3

    def numbers(count):
        if floating:
            return [rng.choice([rng.uniform(-1e9, 1e9), float("inf"), -0.0]) for _ in range(count)]
        return [rng.randint(-(2**63), 2**63 - 1) >> rng.choice([0, 9, 31, 32, 47, 55, 63]) for _ in range(count)]

    if rng.random() < 0.4:
        return numbers(rng.choice(sizes[1:]))
    rows = [numbers(rng.choice(sizes[:3])) for _ in range(rng.choice(sizes))]
    rows.insert(rng.randint(0, len(rows)), numbers(rng.choice(sizes[1:])))
    return rows


def decoded(dump, start=0):
    return dump.rows(start, len(dump)).to_pylist()


@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_plain_list_is_read(dumps, protocol):
    rng = random.Random(protocol)
    for value in [*(sample(rng, [0, 1, 3, 1000, 1001, 2049]) for _ in range(12)), [list(range(40_000)), [1]]]:
        content = dumps(value, protocol)
        dump = read_numbers(as_bytes(content + rng.choice([b"", content])))
        start = rng.randrange(len(value))
        assert (repr(decoded(dump)), decoded(dump, start), dump.end) == (repr(value), value[start:], len(content))


SHARED = [1]


@pytest.mark.parametrize(
    "value",
    [[], [[]], [1, None], [1, 0.5], [1, True], [2**63], [1, [2]], [[1], 2], [[[1]]], [[1], [[]]], [SHARED] * 2, (1,)],
    ids=repr,
)
def test_anything_else_is_left_to_the_unpickler(value):
    assert [read_numbers(as_bytes(pickle.dumps(value, protocol))) for protocol in range(6)] == [None] * 6


def test_damaged_bytes_are_refused_or_read_as_the_unpickler_would():
    rng, accepted = random.Random(1), 0
    for _ in range(300):
        content = pickle.dumps(sample(rng, [0, 1, 2, 3]), rng.choice([2, 4]))
        assert not any(read_numbers(as_bytes(content[:end])) for end in range(len(content)))
        for _ in range(60):
            at = rng.randrange(len(content))
            new = bytes(rng.choices(b"]](()aaee.KMJG\x8a\x94\x95qr\x00\xff", k=rng.randrange(3)))
            damaged = content[:at] + new + content[at + rng.randrange(3) :]
            if damaged != content and (dump := read_numbers(as_bytes(damaged))):
                accepted += 1
                assert repr(decoded(dump)) == repr(pickle.loads(damaged)), damaged
    assert accepted > 500


def test_any_order_of_opcodes_is_refused_or_read_as_the_unpickler_would():
    rng, accepted = random.Random(2), 0
    for _ in range(40_000):
        content = b"\x80\x02]" + b"".join(rng.choices([b"]", b"(", b"a", b"e", b"K\x07"], k=rng.randrange(9))) + b"."
        if dump := read_numbers(as_bytes(content)):
            accepted += 1
            assert decoded(dump) == pickle.loads(content), content
    assert accepted > 200
