"""Every example gives the pinned shards, vocabularies, row counts, rejects and splits.

`digests.json` has a digest of each shard and vocabulary file, and `counts.jsonl` a line for each example with the rest.
An entry changes only with a corrected result that CHANGELOG.md lists; a failing test shows the new value.
"""

import gzip
import hashlib
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.example_builds import EXAMPLE_SPECS, EXAMPLES, built_example, example_name

DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())
COUNTS = dict(map(json.loads, Path(__file__).with_name("counts.jsonl").read_text().splitlines()))


def content(path):
    """Return a file's content in a form that does not depend on the version of zlib or Arrow."""
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix == ".parquet":
        return json.dumps(pq.read_table(path).to_pydict()).encode()
    return path.read_bytes()


def digests(built):
    return {name: hashlib.sha256(content(built.folder / name)).hexdigest()[:32] for name in sorted(built.content())}


def counts(built):
    """Return the row counts of each stage, the rejects, and the size of each split with what decided the splits."""
    manifest = built.manifest
    return {
        "rows": manifest["rows"],
        "steps": [{key: value for key, value in stage.items() if value} for stage in manifest["steps"]],
        "rejects": built.rejects,
        "splits": {name: [shard["records"] for shard in each["shards"]] for name, each in manifest["splits"].items()},
        "row_sample": manifest["row_sample"],
        "warnings": manifest["warnings"],
    }


def test_every_example_that_builds_offline_is_pinned():
    assert set(DIGESTS) == set(COUNTS) == set(map(example_name, EXAMPLE_SPECS))


@pytest.mark.parametrize("name", DIGESTS)
def test_an_example_gives_the_pinned_bytes(name, tmp_path_factory):
    assert digests(built_example(EXAMPLES / f"{name}.yaml", tmp_path_factory)) == DIGESTS[name]


@pytest.mark.parametrize("name", COUNTS)
def test_an_example_gives_the_pinned_counts_rejects_and_splits(name, tmp_path_factory):
    found = counts(built_example(EXAMPLES / f"{name}.yaml", tmp_path_factory))
    assert found == COUNTS[name], json.dumps([name, found])
