"""The steps and the format in docs/architecture.md work when they are added as that page says."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from recordmill.loaders import open_dataset

ROOT = Path(__file__).resolve().parents[2]
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
STEPS = {"length": "Length", "fitting.center": "Center", "fitting.frequency": "Frequency", "count_rows": "CountRows"}
ROWS = [(n, "abc"[n % 3] * (1 + n % 2)) for n in range(60)]
SPEC = {
    "name": "walkthrough",
    "source": {"format": "fixed_width", "path": "in.txt", "widths": {"n": 3, "key": 2}, "types": {"n": "int64"}},
    "steps": [
        {"derive": {"key": "trim(key)"}},
        {"length": {"from": "key", "to": "length"}},
        {"center": {"from": "n", "to": "centered"}},
        {"frequency": {"from": "key", "to": "share"}},
        {"count_rows": {"by": "key", "to": "count"}},
    ],
    "features": {
        "n": "int64",
        "key": "string",
        "length": "int64",
        "centered": "float32",
        "share": "float32",
        "count": "int64",
    },
    "splits": {"fractions": {"train": 0.5, "test": 0.5}, "key": "n"},
}
SERVE = """
import json
from recordmill.loaders import open_dataset
print(json.dumps(open_dataset("out").transform([{"n": 5, "key": "ab"}], features=["length", "centered"])))
open_dataset("out").transform([{"n": 5, "key": "ab"}], features=["count"])
"""


def insert(path, before, text):
    content = path.read_text()
    assert content.count(before) == 1
    path.write_text(content.replace(before, text + before))


@pytest.fixture
def extended(tmp_path):
    """A copy of the package with the page's code in it."""
    package = shutil.copytree(ROOT / "recordmill", tmp_path / "site" / "recordmill")
    for block in BLOCKS:
        if path := re.match(r"# (\S+\.py)\n", block):
            (package / path[1]).write_text(block)
    models, registry = package / "schemas/steps/__init__.py", package / "transforms/steps/registry.py"
    for module, name in STEPS.items():
        key = module.rpartition(".")[2]
        insert(models, "class Each(", f"from recordmill.schemas.steps.examples import {name}\n")
        insert(models, "    each: Each", f"    {key}: {name} | None = None\n")
        insert(registry, "_STEPS: dict", f"from recordmill.transforms.steps.{module} import {name}\n")
        insert(registry, '    "derive":', f'    "{key}": {name},\n')
    [model], [line] = (
        [block for block in BLOCKS if f"# In {path}" in block] for path in ("schemas/sources", "transforms/sources")
    )
    insert(package / "schemas/sources.py", "def format_models", model)
    insert(package / "transforms/sources/registry.py", '    "csv":', line)
    return package.parent


def test_the_walkthroughs_build_and_serve(extended, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("".join(f"{n:03}{key:2}\n" for n, key in ROWS))
    (tmp_path / "spec.yaml").write_text(json.dumps(SPEC))
    monkeypatch.setenv("PYTHONPATH", str(extended))
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "recordmill.pipeline", "build", "spec.yaml", "--output", "out"], check=True)

    splits = {
        name: [row for batch in open_dataset("out").arrow_batches(name) for row in batch.to_pylist()]
        for name in ("train", "test")
    }
    mean = sum(row["n"] for row in splits["train"]) / len(splits["train"])
    assert sorted((row["n"], row["key"]) for rows in splits.values() for row in rows) == ROWS
    trained = [row["key"] for row in splits["train"]]
    for rows in splits.values():
        counts = Counter(row["key"] for row in rows)
        for row in rows:
            assert (row["length"], row["count"]) == (len(row["key"]), counts[row["key"]])
            assert row["centered"] == pytest.approx(row["n"] - mean)
            assert row["share"] == pytest.approx(trained.count(row["key"]) / len(trained))

    served = subprocess.run([sys.executable, "-c", SERVE], capture_output=True, text=True)
    assert json.loads(served.stdout) == [{"length": 2, "centered": pytest.approx(5 - mean)}]
    assert "the feature 'count' passes through steps[4] count_rows" in served.stderr
