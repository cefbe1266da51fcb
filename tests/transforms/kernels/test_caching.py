"""A kernel is compiled again when anything that is compiled into it changes."""

import os
import subprocess
import sys

HELPERS = """\
from recordmill.transforms.kernels.jit import inline
from demo.inner import base

@inline
def helper(value):
    return base(value) + 1
"""
INNER = """\
from recordmill.transforms.kernels.jit import inline

@inline
def base(value):
    return value * {}
"""
KERNEL = """\
from recordmill.transforms.kernels.jit import kernel
from demo import helpers
from demo.constants import OFFSET

@kernel
def run(value: int) -> int:
    return helpers.helper(value) + OFFSET
"""


def test_an_edit_to_a_helper_or_a_constant_in_another_file_takes_effect(mill):
    def result(factor, offset):
        mill.write("demo/inner.py", INNER.format(factor))
        mill.write("demo/constants.py", f"OFFSET = {offset}")
        command = [sys.executable, "-B", "-c", "from demo.main import run; print(run(10))"]
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        return int(subprocess.run(command, cwd=mill.folder, env=environment, capture_output=True, check=True).stdout)

    mill.write("demo/helpers.py", HELPERS)
    mill.write("demo/main.py", KERNEL)
    assert [result(2, 0), result(3, 0), result(3, 100), result(2, 0)] == [21, 31, 131, 21]
    assert len(list(mill.folder.glob("demo/__pycache__/*.nbi"))) == 3, "an unchanged kernel comes from the cache"
