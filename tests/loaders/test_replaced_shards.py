"""A valid TFRecord file that has replaced a shard is refused by every loader and command."""

import json
import shutil

import pytest

from recordmill.loaders import open_dataset, tf_data
from recordmill.schemas.errors import InputError
from support import commands

run = commands.run
LOADERS = ["arrow_batches", "numpy_batches", "to_pandas", "tf_dataset"]


def build(mill, values, **output):
    mill.write("a.csv", "a\n" + "".join(f"{value}\n" for value in values))
    return mill.build({"source": {"format": "csv", "path": "a.csv"}, "features": {"a": "float32"}, "output": output})


def assert_refused(built, loaders, detail="", **options):
    for loader in loaders:
        with pytest.raises(InputError, match=f"is not the shard that the manifest describes.*{detail}"):
            list(getattr(open_dataset(built.dataset), loader)("train", **options))


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("has_head", [True, False])
def test_a_copy_of_another_shard(mill, run, compression, has_head):
    built = build(mill, [1, 2, 3, 4], shards=2, compression=compression)
    if not has_head:  # As release 0.1.0 wrote it.
        for shard in built.manifest["splits"]["train"]["shards"]:
            del shard["head_crc32c"]
        (built.folder / "manifest.json").write_text(json.dumps(built.manifest))
    assert open_dataset(built.dataset).to_pandas()["a"].tolist() == [1, 2, 3, 4]
    shutil.copy(*built.shards())
    assert_refused(built, LOADERS)
    assert_refused(built, ["arrow_batches", "tf_dataset"], shard=(2, 4))
    for command in (["head", "--json"], ["export", "--output", mill.folder / "exported"]):
        status, _, message = run(*command, built.dataset)
        assert status == 1
        assert "is not the shard that the manifest describes" in message


def test_head_shows_nothing_of_a_shard_that_differs_only_at_its_end(mill, run):
    built, other = build(mill, range(20_000)), build(mill, [*range(19_999), -1])
    shutil.copy(other.shards()[0], built.shards()[0])
    status, shown, message = run("head", built.dataset)
    assert (status, shown) == (1, "")
    assert "its checksum differs" in message


def test_large_shards(mill, monkeypatch):
    built, other = build(mill, range(20_000), shards=2), build(mill, [*range(19_999), -1], shards=2)
    shutil.copy(other.shards()[1], built.shards()[1])
    assert_refused(built, LOADERS, "its checksum differs")
    monkeypatch.setattr(tf_data, "MAX_FULL_CHECK_BYTES", 0)
    shutil.copy(*built.shards())
    assert_refused(built, ["tf_dataset"], "its checksum differs")
    built.shards()[1].write_bytes(b"")
    assert_refused(built, LOADERS, "it has 0 bytes")
