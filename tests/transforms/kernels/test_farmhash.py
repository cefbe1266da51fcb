"""FarmHash gives TensorFlow's buckets."""

import random

import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.farmhash import hash_buckets


@pytest.mark.parametrize("buckets", [1, 1000, 2**63 - 1])
def test_strings_of_every_length_hash_as_in_tensorflow(buckets):
    import tensorflow as tf

    rng = random.Random(0)
    texts = [rng.randbytes(size) for size in range(301) for _ in range(4)] + [b"\xff" * size for size in range(301)]
    expected = tf.strings.to_hash_bucket_fast(texts, buckets).numpy()
    assert hash_buckets(pa.array(texts, BINARY), buckets).tolist() == expected.tolist()
