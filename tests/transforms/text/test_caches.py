"""Remembering words and cuts changes no id: the libraries, given each whole text, are the reference."""

import json
import random

import pytest

from support.direct import convert
from support.texts import IDS, WORDPIECES

AWKWARD = [
    *("mill", "Mill", "wheat:", "é", "e\u0301", "\u0301", "İ", "ΟΔΟΣ", "ﬁ", "磨坊", "한글", "🌾", "x" * 101, "don't"),
    *("[SEP]", "[sep]", "[MASK]", "[", "SEP]", "##a", "\x00", "\ufffd", "\u200b", "\u00ad", "\x1c", "\x85", "\x0b"),
    *(" ", " ", " ", "  ", "\t", "\n", "\r\n", "\x0c", "\u00a0", "\u2028", "\u3000"),
]


def awkward_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.randrange(25))) for _ in range(count)]


def tokenizing(mill, texts, vocabulary):
    mill.write("in.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {
        "source": {"format": "jsonl", "path": "in.jsonl"},
        "vocabularies": {"v": vocabulary},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "v"}}],
        "features": {"ids": IDS},
    }


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("max_words", [1 << 20, 50])
def test_wordpiece_gives_the_ids_of_whole_texts(mill, monkeypatch, lowercase, max_words):
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.setattr("recordmill.transforms.text.word_cache._MAX_WORDS", max_words)
    monkeypatch.setattr("recordmill.transforms.text.pretrained._MIN_BYTES_FOR_CACHE", 0)
    monkeypatch.setattr("recordmill.transforms.sources.reader.BLOCK_BYTES", 20_000)
    mill.write("vocab.txt", "\n".join([*WORDPIECES, "M", "mill", "磨", "##é", "σ", "##ς", "[", "]", "'"]) + "\n")
    texts = awkward_texts(2000)
    vocabulary = {"tokenizer": {"wordpiece": "vocab.txt"}, "lowercase": lowercase, "special_in_text": "special"}
    built = mill.build(tokenizing(mill, texts, vocabulary))
    library = tokenizers.Tokenizer.from_file(str(built.folder / "vocabularies" / "v.model")).compile()
    assert built.column("ids") == [list(each.ids) for each in library.encode_batch(texts, add_special_tokens=False)]


@pytest.mark.parametrize("max_bytes", [1 << 20, 5000])
def test_jieba_cuts_alike_in_both_passes(mill, monkeypatch, tiny_pieces, max_bytes):
    rjieba = pytest.importorskip("rjieba")
    monkeypatch.setattr("recordmill.transforms.text.known_cuts.MAX_BYTES", max_bytes)
    rng, words = random.Random(0), ["我们", "研究", "生命", "起源", "北京大学", "，", " ", "mill", "3.5", "🌾", "\n"]
    texts = ["".join(rng.choices(words, k=rng.randrange(6))) for _ in range(400)]
    # Only `train` is counted, so the last pass meets known and new texts side by side.
    spec = tokenizing(mill, texts, {"tokenizer": "jieba"}) | {"splits": {"fractions": {"train": 0.6, "test": 0.4}}}
    spec["features"]["text"] = "string"
    built = mill.build(spec, workers=2)
    ids = {token: index for index, token in enumerate(built.tokens("v"))}
    records = built.records("train") + built.records("test")
    assert len(records) == len(texts)
    for record in records:
        cut = [word for word in rjieba.cut(record["text"][0].decode()) if word.strip()]
        assert record["ids"] == [ids.get(word, ids["<unk>"]) for word in cut]


def test_jieba_sees_each_counted_text_once(mill, monkeypatch):
    rjieba = pytest.importorskip("rjieba")
    seen = []
    for name in ("cut", "tokenize"):
        real = getattr(rjieba, name)
        monkeypatch.setattr(rjieba, name, lambda text, *more, real=real: seen.append(text) or real(text, *more))
    spec = tokenizing(mill, ["我们研究生命的起源", "北京大学"], {"tokenizer": "jieba"})
    assert mill.build(spec).column("ids") != [] and "".join(seen).count("北京大学") == 1
    assert mill.build(spec).records() == convert(mill, spec).records
