"""The start-up shortcuts change no result, and are skipped on a release of Beam that they were not tested with."""

import subprocess
import sys

from recordmill.pipeline import build
from recordmill.transforms.dataset import versions
from support.emulators import outcome, write_workload

ON_AN_UNKNOWN_RELEASE = """
import sys
from recordmill.pipeline.__main__ import main
from recordmill.pipeline.runners import startup

startup._beam_release = lambda: "2.999.0"
# Each shortcut would now break the build if it were applied.
startup._CONNECTORS = ("apache_beam.pipeline",)
startup._patches = startup._caching_options = startup._OPTION_MODULES = None
main()
"""


def test_a_build_is_the_same_without_any_shortcut(tmp_path):
    spec, output = write_workload(tmp_path, rows=20), tmp_path / "out"
    command = [sys.executable, "-P", "-c", ON_AN_UNKNOWN_RELEASE, "build", spec, "--output", output]
    done = subprocess.run([*command, "--direct_num_workers=2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    folder = output / versions.current_version(str(output))
    assert outcome(folder) == outcome(build(spec, tmp_path / "usual", workers=1).path)
