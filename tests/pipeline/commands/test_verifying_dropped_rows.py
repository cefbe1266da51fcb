"""`verify` counts the lines in `dropped/`."""

import pytest

from support import commands
from support.corpora import dropped_of, texts_source

run = commands.run
LEAK = "one two three four five six seven eight"


@pytest.mark.parametrize("incremental", [False, True])
def test_a_lost_line_or_file_is_damage(mill, run, incremental):
    steps = [{"filter": "id > 0"}, {"decontaminate": {"from": "text", "source": texts_source(mill, "t.jsonl", [LEAK])}}]
    spec = {"source": texts_source(mill, "a.jsonl", ["x", LEAK, "y", "Y", LEAK]), "features": {"id": "int64"}}
    if incremental:
        built, count = mill.build(spec | {"steps": steps, "output": {"incremental": "file"}}), 2
    else:
        built, count = mill.build(spec | {"steps": [*steps, {"near_dedupe": {"from": "text"}}]}), 3
    assert (len(dropped_of(built)), run("verify", built.dataset)[0]) == (count, 0)

    [path] = built.folder.glob("dropped/*")
    path.write_bytes(path.read_bytes()[:-5])
    status, _, messages = run("verify", built.dataset)
    assert (status, f"dropped: found {count - 1} rows, but the manifest counts {count}" in messages) == (1, True)
    path.unlink()
    status, _, messages = run("verify", built.dataset)
    assert (status, str(path) in messages) == (1, True)
