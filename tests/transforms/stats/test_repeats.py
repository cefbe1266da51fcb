"""A text or a source row is counted once, however many records it is behind."""

import pytest

from support.direct import convert
from support.specs import csv_source, jsonl_source, python_step, tokenize

DOCUMENTS = [{"id": n, "k": n % 5, "s": ["a " * (1 + (n + at) % 6) for at in range(n % 4)]} for n in range(60)]
TOKENIZE, THRICE = tokenize("s", "ids", "v"), [{"derive": {"copy": "range(3)"}}, {"explode": "copy"}]
LENGTHS = [len(text.split()) for document in DOCUMENTS for text in document["s"]]


def statistics(mill, steps):
    steps = [python_step(mill, "return batch.take(list(range(len(batch))) * 2)") if s == "python" else s for s in steps]
    spec = {"source": jsonl_source(mill, DOCUMENTS), "vocabularies": {"v": {"tokenizer": "whitespace"}}}
    return convert(
        mill, {**spec, "steps": [*steps, {"derive": {"one": "1"}}], "features": {"one": "int64"}}
    ).statistics["train"]


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize(
    ("steps", "source_rows"),
    [
        ([{"explode": "s"}, TOKENIZE], 45),
        ([TOKENIZE, {"explode": "ids"}], 45),
        ([TOKENIZE, {"explode": "ids"}, {"explode": "ids"}], 45),
        ([TOKENIZE, *THRICE], 60),
        ([TOKENIZE, *THRICE, {"filter": "copy = 2"}], 60),
        ([TOKENIZE, *THRICE, {"explode": "ids"}], 45),
        ([TOKENIZE, *THRICE, {"dedupe": ["id", "copy"]}], 60),
        ([TOKENIZE, *THRICE, {"group": {"by": "copy"}}], 60),
        ([TOKENIZE, "python"], 60),
        ([TOKENIZE, {"group": {"by": "k"}}], 60),
        ([TOKENIZE, {"group": {"by": "k"}}, *THRICE], 60),
        ([{"explode": "s"}, {"group": {"by": "k"}}, TOKENIZE, {"explode": "ids"}], 45),
        ([TOKENIZE, {"group": {"by": "k"}}, {"explode": "id"}, {"group": {"by": "id"}}], 60),
    ],
)
def test_each_text_and_source_row_counts_once(mill, request, steps, source_rows, small):
    if small:
        request.getfixturevalue("tiny_pieces")
    found = statistics(mill, steps)
    tokens = found["tokenized"]["ids"]
    assert (tokens["total"], tokens["lengths"]["values"], tokens["longest"]) == (sum(LENGTHS), len(LENGTHS), 6)
    assert (found["source_rows"], found["approximate"], tokens["approximate"]) == (source_rows, [], [])


def test_texts_and_rows_that_are_filtered_after_an_explode_do_not_count(mill):
    found = statistics(mill, [TOKENIZE, {"explode": "ids"}, {"filter": "len(ids) > 3"}])
    assert found["tokenized"]["ids"]["total"] == sum(length for length in LENGTHS if length > 3)
    assert statistics(mill, [{"group": {"by": "k"}}, {"explode": "id"}, {"filter": "id < 7"}])["source_rows"] == 7


def test_many_scattered_repeats_are_estimated_and_said_to_be(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.stats.repeats.EXACT_ITEMS", 1024)
    spec = {
        "source": csv_source(mill, "id,s", [(n, "a b c") for n in range(8000)]),
        "vocabularies": {"v": {"tokenizer": "whitespace"}},
        "steps": [TOKENIZE, *THRICE, {"dedupe": ["id", "copy"]}],
        "features": {"id": "int64"},
    }
    found = convert(mill, spec).statistics["train"]
    tokens = found["tokenized"]["ids"]
    assert (found["source_rows"], tokens["total"]) == pytest.approx((8000, 24000), rel=0.1)
    assert (found["approximate"], "total" in tokens["approximate"], tokens["mean_length"]) == (["source_rows"], True, 3)


def test_a_grouped_list_may_be_exploded_after_a_fan_out_and_a_shuffle(mill):
    source = csv_source(mill, "user,item", [(n % 3, n) for n in range(300)], types={"item": "int64"})
    fan_out = [{"derive": {"k": "range(40)"}}, {"explode": "k"}, {"dedupe": ["user", "k"]}]
    steps = [{"group": {"by": "user"}}, *fan_out, {"explode": "item"}, {"filter": "k > 37"}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"item": "int64"}})
    assert sorted(outcome.values("item")) == sorted([*range(300)] * 2)
    assert outcome.statistics["train"]["source_rows"] == 300
