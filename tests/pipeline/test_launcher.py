"""`build` inside a larger program: its warnings, builds in several threads, and forking afterwards."""

import html
import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import statesampler
from apache_beam.transforms import userstate

from recordmill.pipeline import build
from recordmill.transforms import builds
from support import nightly
from support.specs import csv_source, jsonl_source, lookup

night = nightly.night


def test_warnings_reach_the_log_the_command_and_the_report(mill, caplog):
    source = jsonl_source(mill, [{"label": "two\nlines"}])
    steps = [lookup("label", "label", "labels")]
    spec = mill.spec({"source": source, "vocabularies": {"labels": {}}, "steps": steps, "features": {"label": "int64"}})
    with caplog.at_level(logging.WARNING, "recordmill"):
        result = build(spec, mill.folder / "out", workers=1)
    [warning] = result.manifest.warnings
    assert [record.getMessage() for record in caplog.records if record.name == "recordmill.build"] == [warning]
    assert warning in html.unescape((mill.folder / "out" / result.version / "report.html").read_text())
    done = mill.run("build", spec, "--output", "other", "--json")
    assert (json.loads(done.stdout)["warnings"], done.stderr.count(f"warning: {warning}\n")) == ([warning], 1)
    assert f"warning: {warning}" in mill.run("preview", spec).stderr


def beam_globals():
    level = logging.getLogger("apache_beam").level
    defaults = statesampler.StateSampler.__init__.__defaults__
    return userstate.get_dofn_specs, defaults, worker_handlers.STATE_CACHE_SIZE_MB, level


def test_builds_that_overlap_leave_beam_as_it_was(night, monkeypatch):
    """The first to start is also the first to end."""
    before, started, ended = beam_globals(), [threading.Event(), threading.Event()], threading.Event()

    def publish(publication, results, real=builds.publish):
        number = int(publication.destination.dataset[-1])
        started[number].set()
        assert [started[1], ended][number].wait(60)
        return real(publication, results)

    monkeypatch.setattr(builds, "publish", publish)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(build, night.spec, f"{night.out}0", workers=1)
        assert started[0].wait(120)
        second = pool.submit(build, night.spec, f"{night.out}1", workers=1)
        assert first.result().status == "published"
        ended.set()
        assert second.result().status == "published"
    assert beam_globals() == before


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


def test_a_process_can_fork_after_other_threads_ran_sql(mill):
    """PyTorch's loaders and many web servers fork."""
    source = csv_source(mill, "x", [[1], [2]], types={"x": "int64"})
    mill.spec({"source": source, "steps": [{"derive": {"y": "x + 1"}}], "features": {"y": "int64"}})
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=mill.folder, capture_output=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
