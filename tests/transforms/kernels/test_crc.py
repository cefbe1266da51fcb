"""CRC32C against google-crc32c."""

import os
import random
import subprocess
import sys

import google_crc32c

from recordmill.transforms.kernels import crc
from recordmill.transforms.kernels.spans import as_bytes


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
