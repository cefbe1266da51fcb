"""Compiling and caching kernels."""

import os
import subprocess
import sys

from recordmill.pipeline import build
from support.emulators import outcome, write_workload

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


def test_a_build_is_the_same_if_numba_lacks_the_internals_that_load_kernels_quickly(tmp_path):
    spec = write_workload(tmp_path)
    code = (
        "import sys, numba; from recordmill.pipeline import build; "
        # Numba has already imported what it needs from this module, so only our own import of it fails.
        "numba.njit(lambda: 0)(); sys.modules['numba.core.compiler_lock'] = None; "
        "print(build(*sys.argv[1:], workers=1).path)"
    )
    expected = outcome(build(spec, tmp_path / "usual", workers=1).path)
    done = subprocess.run([sys.executable, "-P", "-c", code, spec, tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert outcome(done.stdout.strip()) == expected
