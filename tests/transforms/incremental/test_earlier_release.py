"""An incremental dataset that release 0.2.0 built still opens and rebuilds. The fixture is never regenerated."""

import shutil
from pathlib import Path

from recordmill.loaders import open_dataset
from recordmill.pipeline import build
from recordmill.transforms.dataset import history
from recordmill.transforms.incremental import states

FIXTURE = Path(__file__).parents[2] / "fixtures" / "incremental-0.2.0"


def rows_of(dataset):
    return [(row["n"], row["label"]) for batch in dataset.arrow_batches() for row in batch.to_pylist()]


def test_it_is_converted_again_without_loading_its_states_and_then_reused(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURE, tmp_path / "project")
    spec, output = folder / "spec.yaml", folder / "dataset"
    old = open_dataset(output)
    assert (old.manifest.release, rows_of(old)) == ("0.2.0", [(1, 0), (2, 1), (3, 2), (4, 2)])

    (folder / "days/03.csv").write_text("n,label\n5,d\n6,b\n")
    with monkeypatch.context() as patch:
        # The old pickles name modules that may have moved, so loading one is an error.
        patch.delattr(states, "_decode")
        first = build(spec, output, workers=1)
    assert [part.reused for part in first.manifest.parts] == [False, False, False]
    assert rows_of(open_dataset(output)) == [*rows_of(old), (5, 3), (6, 1)]

    (folder / "days/04.csv").write_text("n,label\n7,a\n")
    second = build(spec, output, workers=1)
    assert [part.reused for part in second.manifest.parts] == [True, True, True, False]
    list(history.prune(str(output), keep=1))
    assert sorted(path.name for path in output.iterdir()) == [second.version, "CURRENT"]
