"""The commands and the report on packed and masked records."""

import re

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import InputError, SpecError
from support import commands
from support.builds import Built, Mill
from support.packing import LISTS, pack_spec, write_rows
from support.texts import WORDPIECES, letter_pieces, text_spec

run = commands.run

TEXTS = ["a b", "c", "d e f g h i j k l", "m n o"]
TOKENIZE = {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words", "end": True}}
WORDS = {"vocabularies": {"words": {"tokenizer": "whitespace"}}}


def output_of(result):
    status, output, messages = result
    assert not status, messages
    return output


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("packed"))
    source = write_rows(mill, [{"text": text} for text in TEXTS])
    return mill.build(pack_spec(source, TOKENIZE, length=7, how="whole", too_long="truncate") | WORDS)


def test_the_token_counts_show_real_and_dropped_tokens(packed, run):
    tokens = {"tokens_in": 19, "packed": 16, "padding": 5, "truncated": 3, "remainder": 0}
    assert [step["tokens"] for step in packed.manifest["steps"]] == [None, None, {"train": tokens}, None]
    assert re.search(r"steps\[1\] pack +train +19 +3 +16 +5 +76.2%", output_of(run("stats", packed.dataset)))
    page = (packed.folder / "report.html").read_text()
    assert "real tokens" in page and "76.2%" in page and "could not be made" not in page


def test_decode_shows_a_record_whole(packed, run):
    lines = "".join(f"{ids}\n" for ids in packed.column("ids"))
    texts = ["a b </s> m n o </s>", "c </s>", "d e f g h i j"]
    assert output_of(run("decode", packed.dataset, "--feature", "ids", stdin=lines.encode())).splitlines() == texts


def test_preview_shows_each_record_at_its_first_row(packed, run):
    shown = output_of(run("preview", packed.dataset.parent / "spec.yaml"))
    assert re.findall(r"rows.jsonl, line (\d+)", shown) == ["1", "2", "3"]
    assert "[1, 1, 1, 2, 2, 2, 2]" in shown


def test_a_build_without_the_segment_ids_still_packs(packed, run, tmp_path):
    without = "--without", "segments", "--without", "positions"
    output_of(run("build", packed.dataset.parent / "spec.yaml", *without, "--output", tmp_path))
    assert Built(tmp_path).records() == [{"ids": ids} for ids in packed.column("ids")]


@pytest.mark.parametrize("feature", ["ids", "segments"])
def test_transform_refuses_what_is_packed(packed, feature):
    with pytest.raises(SpecError, match=rf"'{feature}' passes through steps\[1\] pack"):
        open_dataset(packed.dataset).transform({"text": "a"}, features=[feature])


def test_transform_refuses_what_is_masked_or_in_windows_but_serves_the_rest(mill):
    windows = {"tokenize": TOKENIZE["tokenize"] | {"to": "window", "max_length": 3, "every": 2}}
    mask = {"mask": {"from": "ids", "vocabulary": "words", "most": 1}}
    steps = [TOKENIZE, {"derive": {"plain": "ids"}}, mask, windows]
    features = dict.fromkeys(["ids", "masked_lm_ids", "plain", "window"], LISTS)
    built = mill.build({"source": write_rows(mill, [{"text": "a b"}]), "steps": steps, "features": features, **WORDS})
    dataset = open_dataset(built.dataset)
    for feature, step in (("ids", "mask"), ("masked_lm_ids", "mask"), ("window", "tokenize with `every`")):
        with pytest.raises(SpecError, match=rf"'{feature}' passes through steps\[\d\] {step}"):
            dataset.transform({"text": "a b"}, features=[feature])
    assert dataset.transform({"text": "a b"}, features=["plain"]) == {"plain": built.column("plain")[0]}


PACK = {"pack": {"columns": ["ids"], "length": 20, "how": "whole"}}
MASK = {"mask": {"from": "ids", "vocabulary": "v", "rate": 1, "most": 20}}
CHAT = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}[SEP]{% endfor %}"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("step", "after", "value", "expected", "wrong", "message"),
    [
        ({"chat": CHAT}, [PACK], [{"role": "user", "content": "ab"}], "u : a ##b [SEP]", "ab", "holds chats"),
        ({"words": True, "end": True}, [PACK, MASK], ["ab", "c"], "a ##b c [SEP]", "ab c", "list of words"),
        ({"start": True, "max_length": 3, "pad": True}, [MASK], "a", "[CLS] a [PAD]", "\ud800", "surrogate"),
        ({"from": ["text", "text"], "end": True}, [MASK], ("a", "b"), "a [SEP] b [SEP]", (["a"], ["b"]), "one text"),
    ],
)
def test_the_tokenizer_returns_the_ids_before_pack_and_mask(mill, step, after, value, expected, wrong, message):
    rows = [{"text": value[0] if isinstance(value, tuple) else value}]
    built = mill.build(text_spec(mill, rows, letter_pieces(mill), step, after=after))
    tokenizer = open_dataset(built.dataset).tokenizer("ids")
    assert tokenizer.encode(value) == list(map(WORDPIECES.index, expected.split()))
    with pytest.raises(InputError, match=message):
        tokenizer.encode(wrong)
