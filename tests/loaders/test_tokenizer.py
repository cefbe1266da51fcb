"""`Tokenizer.encode` gives the stored ids, whatever prepared the text, or says that it cannot."""

import pickle
import shutil

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import InputError, SpecError
from support.texts import IDS, text_spec

WORDS = {"tokenizer": "whitespace"}
TEXTS = ["Hello World", "A-B hello", "", "x-Y"]
ROWS = [{"text": text, "title": "T", "n": index} for index, text in enumerate(TEXTS)]


def test_earlier_derive_steps_are_repeated(mill):
    before = [
        {"derive": {"low": "lower(text)", "other": "n + 1"}},
        {"filter": "other > 0"},
        {"derive": {"text": "replace(low, '-', ' ')"}},
    ]
    built = mill.build(text_spec(mill, ROWS, WORDS, {"end": True}, before, [{"derive": {"text": "upper(text)"}}]))
    printed = mill.run("encode", built.folder, "--feature", "ids", stdin="\n".join(TEXTS) + "\n")
    assert [list(map(int, line.split())) for line in printed.stdout.splitlines()] == built.column("ids")
    tokenizer = open_dataset(built.dataset).tokenizer("ids")
    assert [tokenizer.encode(text) for text in TEXTS] == built.column("ids")
    assert tokenizer.decode(tokenizer.encode("Hello a", other_steps=False)) == "<unk> a"
    ids, pickled = built.column("ids"), pickle.dumps(tokenizer)
    shutil.rmtree(built.dataset)
    assert pickle.loads(pickled).encode_batch([*TEXTS, None]) == [*ids, None]
    assert tokenizer.encode_batch([]) == []


def test_both_texts_of_a_pair_are_prepared(mill):
    before = [{"derive": {"a": "lower(title)", "b": "upper(text)"}}]
    built = mill.build(text_spec(mill, ROWS, WORDS, {"from": ["a", "b"], "end": True}, before))
    tokenizer = open_dataset(built.dataset).tokenizer("ids")
    assert tokenizer.encode_batch(("T", text) for text in TEXTS) == built.column("ids")
    assert tokenizer.encode("T") == built.column("ids")[2]


def test_a_value_on_which_a_step_fails_raises(mill):
    before = [{"derive": {"text": "(text::INT * 2)::VARCHAR"}}]
    built = mill.build(text_spec(mill, [{"text": "4"}], WORDS, {}, before))
    tokenizer = open_dataset(built.dataset).tokenizer("ids")
    assert [tokenizer.encode("4")] == built.column("ids")
    with pytest.raises(InputError, match="four"):
        tokenizer.encode_batch(["4", "four"])


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([{"derive": {"text": "title || ' ' || text"}}], [], "is made from text, title"),
        ([{"derive": {"text": "split(text, '-')"}}, {"explode": "text"}], [], r"passes through steps\[1\] explode"),
        ([{"python": "step.py:same"}], [], r"steps\[0\] python"),
        ([], [{"derive": {"ids": "ids[2:]"}}], "a later step"),
    ],
)
def test_where_one_value_is_not_enough_transform_is_named(mill, before, after, cause):
    mill.write("step.py", "def same(batch):\n    return batch\n")
    built = mill.build(text_spec(mill, ROWS, WORDS, {}, before, after, features={"ids": IDS | {"vocabulary": "v"}}))
    tokenizer = open_dataset(built.dataset).tokenizer("ids")
    with pytest.raises(SpecError, match=f"{cause}.*use `transform`"):
        tokenizer.encode("Hello")
    assert tokenizer.decode(tokenizer.encode("Hello", other_steps=False)) == "Hello"


@pytest.mark.parametrize("kind", ["int64", "float64", "string"])
def test_a_label_is_read_as_the_source_reads_it(mill, kind):
    cells = ["007", "7", "NA", "+12"]
    mill.write("a.csv", "code\n" + "\n".join(cells) + "\n")
    spec = {
        "source": {"format": "csv", "path": "a.csv", "types": {"code": kind}, "missing": ["NA"]},
        "vocabularies": {"v": {"unknown": "token"}},
        "steps": [{"lookup": {"from": "code", "to": "id", "vocabulary": "v"}}],
        "features": {"id": {"type": "int64", "optional": True}},
    }
    dataset = open_dataset(mill.build(spec).dataset)
    stored, tokenizer = next(dataset.arrow_batches())["id"].to_pylist(), dataset.tokenizer("id")
    assert tokenizer.encode_batch(cells) == stored
    assert (tokenizer.encode(7), tokenizer.encode(["7", "007"])) == (stored[1], stored[1::-1])
