"""Environment variables that must be set before any import, and the fixtures that most tests use."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

os.environ.update(
    NUMBA_BOUNDSCHECK="1",
    # No client may probe a cloud's metadata address.
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TF_CPP_MIN_LOG_LEVEL="3",
    CUDA_VISIBLE_DEVICES="-1",
)


QUICK_FOLDERS = [
    ROOT / "tests" / "schemas",
    *(ROOT / "tests" / "transforms" / name for name in ("engine", "plan", "records", "rows", "serving", "shuffle")),
    *(ROOT / "tests" / "transforms" / name for name in ("sources", "stats", "steps")),
]
QUICK_SKIPS = ["support.builds.Mill.build", "support.builds.Mill.run"]
"""What takes seconds: a build on Beam, and a command in a new process."""


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="Run the first case of each test in QUICK_FOLDERS that needs no Beam build.",
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        config.option.reportchars = "fE"


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.is_file():
        return not any(map(collection_path.is_relative_to, QUICK_FOLDERS)) or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        firsts = {}
        for item in items:
            firsts.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = firsts.values()


@pytest.fixture(autouse=True)
def _skip_slow_calls(request, monkeypatch):
    if request.config.getoption("--quick"):
        for name in QUICK_SKIPS:
            monkeypatch.setattr(name, lambda *_, **__: pytest.skip("not in the quick tier"))


@pytest.fixture
def mill(tmp_path):
    """A temporary folder in which to write inputs and build datasets."""
    from support.builds import Mill

    return Mill(tmp_path)


@pytest.fixture(scope="session")
def data():
    """The folder of real inputs, which is not part of the project."""
    folder = Path(os.environ.get("RECORDMILL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real inputs are not at {folder}; set RECORDMILL_TEST_DATA")
    return folder


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Shrink read tasks, batches and shuffle buckets, so that a few kilobytes run the same code as terabytes."""
    monkeypatch.setattr("recordmill.transforms.sources.tasks.TASK_BYTES", (500, 500))
    monkeypatch.setattr("recordmill.transforms.sources.reader.BLOCK_BYTES", 300)
    monkeypatch.setattr("recordmill.transforms.shuffle.runs.RUN_BYTES", 3000)
    monkeypatch.setattr("recordmill.transforms.shuffle.runs.BUCKET_BYTES", (1500, 1500))
    monkeypatch.setattr("recordmill.transforms.shuffle.slices.MAX_SLICES", 3)
    monkeypatch.setattr("recordmill.transforms.rows.batch.BATCH_BYTES", 2000)
