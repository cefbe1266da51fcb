"""Every example gives the shards and vocabularies that it gave in the last release.

An entry of `digests.json` changes only with a corrected result that CHANGELOG.md lists.
"""

import gzip
import hashlib
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.example_builds import EXAMPLES, built_example

RELEASED = json.loads(Path(__file__).with_name("digests.json").read_text())


def content(path):
    """Return what a file holds, without what only the version of zlib or of Arrow decides."""
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix == ".parquet":
        return json.dumps(pq.read_table(path).to_pydict()).encode()
    return path.read_bytes()


def digests(built):
    return {name: hashlib.sha256(content(built.folder / name)).hexdigest()[:32] for name in sorted(built.content())}


@pytest.mark.parametrize("name", RELEASED)
def test_an_example_gives_the_released_bytes(name, tmp_path_factory):
    assert digests(built_example(EXAMPLES / f"{name}.yaml", tmp_path_factory)) == RELEASED[name]
