"""A program that has built a dataset can still fork, as PyTorch's loaders and many web servers do."""

import subprocess
import sys

from support.specs import csv_source

PROGRAM = """
import os, sys, threading
from recordmill.loaders import open_dataset
from recordmill.pipeline import build

build("spec.yaml", "dataset", workers=2)
dataset, served = open_dataset("dataset"), threading.Event()
serve = lambda: (dataset.transform({"x": 1}), served.set(), threading.Event().wait())
threading.Thread(target=serve, daemon=True).start()
served.wait()
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
os._exit(dataset.transform({"x": 20})["y"] != 21)
"""


def test_a_child_lives_after_other_threads_ran_sql(mill):
    source = csv_source(mill, "x", [[1], [2]], types={"x": "int64"})
    mill.spec({"source": source, "steps": [{"derive": {"y": "x + 1"}}], "features": {"y": "int64"}})
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=mill.folder, capture_output=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
