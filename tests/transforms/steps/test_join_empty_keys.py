"""Empty text matches itself in a join, which is seldom what is meant."""

import pytest

from support.direct import convert


def join(mill, theirs, **source):
    mill.write("a.csv", "k,a\n" + ",1\n" * 300 + "x,3\n")
    mill.write("b.csv", theirs)
    spec = {
        "source": {"format": "csv", "path": "a.csv", **source},
        "steps": [{"join": {"source": {"format": "csv", "path": "b.csv", **source}, "key": "k"}}],
        "features": {"a": "int64", "b": "int64"},
    }
    return convert(mill, spec)


@pytest.mark.parametrize("broadcast_bytes", [0, 1 << 20])
def test_rows_that_match_on_an_empty_key_are_counted(mill, tiny_pieces, monkeypatch, broadcast_bytes):
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", broadcast_bytes)
    outcome = join(mill, "k,b\n,10\n,20\nx,30\n")
    [warning] = outcome.warnings
    assert len(outcome.records) == 601
    assert "key 'k' is empty and matched other empty keys: 300; " in warning
    assert '`missing: [""]`' in warning
    assert join(mill, "k,b\nx,30\n").warnings == []


def test_the_advised_setting_stops_the_matches(mill):
    outcome = join(mill, "k,b\n,10\nx,30\n", missing=[""])
    assert (outcome.values("b"), outcome.warnings) == ([30], [])
