"""The `dedupe` step."""

import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.specs import HALVES, csv_source, jsonl_source
from support.steps import by_split, events, run


def test_a_key_of_an_unusable_type_is_a_spec_error(mill):
    with pytest.raises(SpecError, match=r"steps\[1\].dedupe: a column's type cannot be used"):
        run(mill, [{"derive": {"z": "INTERVAL 1 DAY"}}, {"dedupe": "z"}], {"n": "int64"})


@pytest.mark.parametrize("key", ["user || time", "[user, time]", "{'u': user, 't': nullif(time, '3')}"])
def test_dedupe_keeps_the_first_of_each_key(mill, tiny_pieces, hashes, key):
    rows, content = events()
    firsts = {(user + str(time) if "||" in key else (user, time)): item for user, time, item in reversed(rows)}
    outcome = run(mill, [{"derive": {"key": key}}, {"dedupe": "key"}], {"item": "int64"}, content)
    assert outcome.values("item") == sorted(firsts.values())
    assert outcome.stages["steps[1] dedupe"].filtered == 400 - len(firsts)


def test_dedupe_keeps_the_first_held_out_copy(mill, tiny_pieces):
    rows = [(n, n % 40, "train" if n < 80 or n % 40 < 10 else ["test", "dev"][n // 40 % 2]) for n in range(160)]
    splits = {"column": "part", "names": ["test", "train", "dev"]}
    spec = {"source": csv_source(mill, "n,k,part", rows), "features": {"n": "int64"}, "splits": splits}
    built = mill.build(spec | {"steps": [{"dedupe": "k"}], "checks": {"min_records": 0}}, workers=2)
    kept = [[n for [n] in built.column("n", split)] for split in splits["names"]]
    assert kept == [list(range(90, 120)), list(range(10)), []]
    within = convert(mill, spec | {"steps": [{"dedupe": ["k", "_split"]}]})
    assert by_split(within) == [list(range(90, 120)), list(range(40)), list(range(130, 160))]


def test_dedupe_keeps_every_row_whose_whole_key_is_missing(mill):
    keys = [(None, None), ("", None), (None, None), ("u", None), ("u", ""), ("", "v"), (None, "v")]
    source = jsonl_source(mill, [{"n": n, "a": a, "b": b} for n, (a, b) in enumerate(keys)])
    built = mill.build({"source": source, "steps": [{"dedupe": ["a", "b"]}], "features": {"n": "int64"}})
    assert built.column("n") == [[0], [1], [2], [3], [5]]


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("stratify", [None, "kind"])
def test_rows_without_the_key_of_a_dedupe_do_not_all_share_a_split(mill, several, stratify):
    source = csv_source(mill, "n,url,kind", [(n, "" if n < 100 else f"u{n % 20}", "a") for n in range(200)])
    spec = {"sources": {"web": source}} if several else {"source": source}
    spec |= {"steps": [{"dedupe": "url"}], "features": {"n": "int64"}, "splits": {**HALVES, "stratify": stratify}}
    train, test = by_split(convert(mill, spec))
    assert sorted(train + test) == list(range(120))
    assert 30 < sum(n < 100 for n in test) < 70
