"""Stopping a build, by a signal or by a worker's failure."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from recordmill.pipeline import launcher
from recordmill.schemas.errors import TypesChanged
from recordmill.transforms import builds
from recordmill.transforms.dataset import versions
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.runtime.monitor import get_monitor
from support import nightly
from support.nightly import PLAIN

night = nightly.night


def disguise(number):
    """Turn the interrupt into another error, as DuckDB does."""
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        raise RuntimeError("Query interrupted") from None


def print_and_fail(number):
    """Print the interrupt and raise another error, as NumPy's C interface does while it is imported."""
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        sys.excepthook(*sys.exc_info())
        raise ImportError("failed to import") from None


def swallow(number):
    """Lose the interrupt in a finalizer."""

    class Finalized:
        def __del__(self):
            signal.raise_signal(number)

    Finalized()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("library", [signal.raise_signal, disguise, print_and_fail, swallow])
def test_a_signal_stops_the_build_however_a_library_handles_it(night, monkeypatch, library, number):
    real = launcher.fingerprint
    monkeypatch.setattr(launcher, "fingerprint", lambda *arguments: (library(number), real(*arguments))[1])
    status, out, err = night.command("build", "--json")
    assert (status, err) == (128 + number, f"error: stopped by {number.name}; nothing was published\n")
    assert (json.loads(out)["exit_status"], night.current) == (status, None)


def test_a_signal_just_before_publishing(night, monkeypatch):
    def interrupted(publication, results, real=builds.publish):
        os.kill(os.getpid(), signal.SIGTERM)
        while not get_monitor(publication.destination.version).failure:
            time.sleep(0.01)
        return real(publication, results)

    monkeypatch.setattr(builds, "publish", interrupted)
    assert (night.command("build")[0], os.listdir(night.out)) == (143, [])


def test_a_signal_after_publishing_is_too_late(night, monkeypatch):
    real = versions.read_manifest
    monkeypatch.setattr(versions, "read_manifest", lambda path: (signal.raise_signal(signal.SIGTERM), real(path))[1])
    status, out, _ = night.command("build", "--json")
    assert (status, json.loads(out)["version"]) == (0, night.current)


def test_a_signal_during_the_commands_imports(night):
    code = (
        "import signal, sys; from recordmill.pipeline.__main__ import main; "
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'typer' and signal.raise_signal(2)); "
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "versions", night.out], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "error: stopped by SIGINT\n")


def test_a_full_disk_under_one_of_several_workers(night, monkeypatch):
    """The other worker's error reaches Beam first."""
    failed = threading.Event()

    def write_shard(spec, folder, shard, blocks):
        if shard.index == 1:
            failed.set()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        failed.wait(2)
        time.sleep(0.1)
        raise ValueError("what the first failure caused")

    night.define(**PLAIN, output={"shards": 2})
    monkeypatch.setattr(builds, "write_shard", write_shard)
    status, _, err = night.command("build", "--workers=2")
    assert (status, err.splitlines()[-1]) == (1, "error: No space left on device; nothing was published")


def test_a_signal_during_the_retry_with_wider_types(night, monkeypatch):
    def run(*arguments, real=launcher._run, **options):
        if not tries:
            tries.append(True)
            interrupts.hold()
            raise TypesChanged("late")
        os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments, **options)

    tries = []
    monkeypatch.setattr(launcher, "_run", run)
    assert (night.command("build")[0], night.current) == (143, None)
