"""A full disk behind standard output. The exit status still says whether the dataset changed."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from recordmill.loaders import open_dataset
from support.specs import csv_source


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_does_not_fail_a_build_or_a_rollback(mill):
    first = mill.build({"source": csv_source(mill, "x", [(1,)]), "features": {"x": "int64"}}, "out").folder.name

    def run(*arguments, both=False):
        with open("/dev/full", "w") as full:
            command = [sys.executable, "-m", "recordmill.pipeline", *arguments]
            errors = full if both else subprocess.PIPE
            return subprocess.run(command, stdout=full, stderr=errors, text=True, cwd=mill.folder)

    done = run("build", "spec.yaml", "--output", "out", "--force", "--json")
    assert (done.returncode, "could not be printed: No space left" in done.stderr) == (0, True)
    assert open_dataset(mill.folder / "out").manifest.parent == first
    assert run("rollback", "out", both=True).returncode == 0
    assert open_dataset(mill.folder / "out").manifest.version == first


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_the_version_and_a_full_standard_output(mill):
    assert mill.run("--version").stdout == f"recordmill {metadata.version('recordmill')}\n"
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "recordmill.pipeline", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines()), "No space left" in done.stderr) == (1, 1, True)
