"""The examples, each built once for the whole test run."""

import fcntl
import os
from pathlib import Path

from recordmill.pipeline import build
from support.builds import Built

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ALL_EXAMPLE_SPECS = sorted(EXAMPLES.glob("*/*.yaml"))
EXAMPLE_SPECS = [path for path in ALL_EXAMPLE_SPECS if path.parent.name != "mixed_corpus"]
"""The specs that build without the Hugging Face hub. `mixed_corpus` needs it, and has its own tests."""


def example_name(spec_path):
    """Return a name such as `text_pairs/sequence`."""
    return f"{spec_path.parent.name}/{spec_path.stem}"


def built_example(spec_path, tmp_path_factory):
    """Return the example's dataset as a `Built`. Other tests share it, so it must not be changed."""
    base = tmp_path_factory.getbasetemp()
    output = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "examples" / example_name(spec_path)
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (output / "CURRENT").exists():
            build(spec_path, output, workers=1)
    return Built(output)
