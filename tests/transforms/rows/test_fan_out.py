"""A fan-out yields bounded batches, copies nothing large for each child, and does not change the results."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.shuffle.spill import SpillStore
from support.direct import batch_sizes, convert, plan_of
from support.specs import INTS, csv_source, jsonl_source, python_step, tokenize


def documents(sentences, count=3):
    return [{"id": n, "s": [f"doc{n} sentence{at} of some length" for at in range(sentences)]} for n in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_children_are_their_parents_repeated(tiny_pieces, seed):
    rng = random.Random(seed)
    counts = np.array([rng.choice([0, 1, 3, 200]) for _ in range(rng.randrange(1, 12))])
    texts = [rng.choice("ab") * rng.choice([1, 900]) for _ in counts]
    rows = np.arange(len(counts))
    fan_out = FanOut(Batch({"text": canonical(pa.array(texts))}, rows, 0 * rows), counts, None)
    batches = [fan_out.children(*piece) for piece in fan_out.pieces()]
    found = [
        (*batch.full_position(row), text)
        for batch in batches
        for row, text in enumerate(unshare(batch.columns["text"]).tolist())
    ]
    assert found == [(row, at, texts[row]) for row, count in enumerate(counts) for at in range(count)]
    assert max(map(len, batches)) <= 22


@pytest.mark.parametrize("output", [{}, {"shuffle": True}])
@pytest.mark.parametrize("last", [[], [{"dedupe": ["a", "b"]}]])
def test_one_rows_fan_out_is_cut_into_batches_and_keeps_its_order(mill, request, last, output):
    source = jsonl_source(mill, [{"a": list(range(size)), "b": list(range(size))} for size in (40, 0)])
    steps = [{"explode": "a"}, {"explode": "b"}, *last]
    spec = {
        "source": source,
        "steps": steps,
        "features": {"a": "int64", "b": "int64"},
        "output": {"shards": 3, **output},
    }
    whole = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    assert max(batch_sizes(plan_of(mill, spec))) < 100
    cut = mill.build(spec, workers=2)
    assert cut.content() == whole.content()
    pairs = [(record["a"][0], record["b"][0]) for record in cut.records()]
    assert (sorted(pairs) if output else pairs) == [(a, b) for a in range(40) for b in range(40)]
    assert cut.statistics["splits"]["train"]["source_rows"] == 1


@pytest.mark.parametrize("how", ["inner", "left"])
def test_a_row_with_more_matches_than_fit_in_memory(mill, tiny_pieces, monkeypatch, how):
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", 0)
    right = csv_source(mill, "k,v", [("many", n) for n in range(600)] + [("one", 7)], "right.csv")
    source = csv_source(mill, "k", [["many"], ["none"], ["one"], ["many"]])
    features = {"v": {"type": "int64", "default": -1}}
    built = mill.build(
        {"source": source, "steps": [{"join": {"source": right, "key": "k", "how": how}}], "features": features}
    )
    assert [v for [v] in built.column("v")] == [*range(600), *[-1] * (how == "left"), 7, *range(600)]
    assert built.statistics["splits"]["train"]["source_rows"] == 3 + (how == "left")


GROWING = {
    "dedupe": [{"explode": "s"}, {"dedupe": "s"}],
    "rejects": [{"explode": "s"}, {"require": "hash(s) % 4 <> 0"}],
    "rejects after dedupe": [{"explode": "s"}, {"dedupe": "s"}, {"require": "hash(s) % 4 <> 0"}],
    "hidden columns": [tokenize("s", "s", "v"), {"explode": "s"}, {"dedupe": "s"}],
    "shared hidden columns": [
        tokenize("s", "s", "v"),
        {"derive": {"i": "range(len(s))"}},
        {"explode": "i"},
        {"dedupe": ["id", "i"]},
    ],
    "windows": [{"derive": {"i": "range(len(s))"}}, {"explode": "i"}, {"derive": {"w": "s[i:i + 2]"}}, {"dedupe": "w"}],
    "groups": [
        {"explode": "s"},
        {"group": {"by": "id"}},
        {"explode": "s"},
        {"require": "hash(s) % 4 <> 0"},
        {"dedupe": "s"},
    ],
}


@pytest.mark.parametrize("name", GROWING)
def test_the_bytes_that_travel_grow_with_the_input_and_not_with_its_square(mill, monkeypatch, name):
    def traffic(sentences):
        sizes = []
        monkeypatch.setattr(SpillStore, "put", lambda spill, table: sizes.append(table.nbytes) or put(spill, table))
        spec = {"source": jsonl_source(mill, documents(sentences)), "steps": GROWING[name], "features": {"id": "int64"}}
        convert(mill, {**spec, "vocabularies": {"v": {"tokenizer": "whitespace"}}})
        return sum(sizes)

    put = SpillStore.put
    assert traffic(1600) < 5 * traffic(400)


@pytest.mark.parametrize("between", [[], [{"dedupe": "s"}], ["python"]])
@pytest.mark.parametrize("small", [False, True])
def test_the_rejects_of_one_source_row_keep_it_once(mill, request, between, small):
    if small:
        request.getfixturevalue("tiny_pieces")
    rows = documents(150)
    between = [python_step(mill, "return batch") if step == "python" else step for step in between]
    steps = [
        {"explode": "s"},
        *between,
        {"require": "s NOT LIKE '%7 of%'"},
        {"derive": {"n": "replace(s[-16], '9', 'x')"}},
    ]
    spec = {
        "source": jsonl_source(mill, rows),
        "steps": steps,
        "features": {"n": "int64"},
        "checks": {"max_rejected": 90},
    }
    built = mill.build(spec, workers=2)
    assert [reject["line"] for reject in built.rejects] == [1] * 30 + [2] * 30 + [3] * 30
    assert [reject["row"] for reject in built.rejects] == [
        each for row in rows for each in [json.dumps(row), *[None] * 29]
    ]


def test_the_children_of_a_group_show_the_group_once(mill):
    source = csv_source(mill, "k,n", [(n % 2, n) for n in range(6)], types={"n": "int64"})
    steps = [{"group": {"by": "k"}}, {"explode": "n"}, {"require": "n < 2"}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"n": "int64", "k": "int64"}})
    assert [reject["row"] for reject in outcome.rejects] == [
        {"k": 0, "n": [0, 2, 4]},
        None,
        {"k": 1, "n": [1, 3, 5]},
        None,
    ]


def test_windows_of_a_long_series(mill, tiny_pieces):
    source = csv_source(mill, "t", [[n] for n in range(300)], types={"t": "int64"})
    steps = [
        {"derive": {"one": "1"}},
        {"group": {"by": "one", "order_by": "t"}},
        {"derive": {"start": "range(1, len(t) - 2)"}},
        {"explode": "start"},
        {
            "derive": {
                "window": "t[start:start + 2]",
                "next": "t[start + 3]",
                "rest": "list_sum(t) - list_sum(t[:start])",
            }
        },
    ]
    outcome = convert(
        mill, {"source": source, "steps": steps, "features": {"window": INTS, "next": "int64", "rest": "int64"}}
    )
    assert outcome.records == [
        {"window": [n, n + 1, n + 2], "next": [n + 3], "rest": [sum(range(n + 1, 300))]} for n in range(297)
    ]
