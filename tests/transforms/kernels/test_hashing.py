"""The hashes of values, which must never change."""

import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING, canonical
from recordmill.transforms.kernels.hashing import hash_values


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
