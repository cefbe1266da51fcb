"""Every example gives the shards and vocabularies that it gave when it was first released.

An entry of `digests.json` is never made again from the current code. A corrected result goes into
CHANGELOG.md first.
"""

import gzip
import hashlib
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from recordmill.pipeline import build
from recordmill.pipeline.specs import resolve_spec
from support.builds import Built
from support.example_builds import EXAMPLES, built_example

RELEASED = json.loads(Path(__file__).with_name("digests.json").read_text())
RELEASED_SETTINGS = {
    "next_item/spec": [
        "steps[3].derive.sub_sample="
        "\"[(hash(_seed, user_id, step) % vocabulary_size('movies'))::BIGINT FOR step IN range(sl)]\""
    ]
}
"""These turn an example that has been edited since back into its released spec."""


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
def test_an_example_gives_the_released_bytes(name, tmp_path_factory, tmp_path):
    if name in RELEASED_SETTINGS:
        build(resolve_spec(EXAMPLES / f"{name}.yaml", settings=RELEASED_SETTINGS[name]), tmp_path, workers=1)
        built = Built(tmp_path)
    else:
        built = built_example(EXAMPLES / f"{name}.yaml", tmp_path_factory)
    assert digests(built) == RELEASED[name]
