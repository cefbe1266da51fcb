"""The cache of jieba's token boundaries, against jieba itself."""

import random

import pytest

from support.direct import convert
from support.texts import text_spec


@pytest.mark.parametrize("max_bytes", [1 << 20, 5000])
def test_jieba_segments_alike_in_both_passes(mill, monkeypatch, tiny_pieces, max_bytes):
    rjieba = pytest.importorskip("rjieba")
    monkeypatch.setattr("recordmill.transforms.text.chinese.MAX_BYTES", max_bytes)
    rng, words = random.Random(0), ["我们", "研究", "生命", "起源", "北京大学", "，", " ", "mill", "3.5", "🌾", "\n"]
    texts = ["".join(rng.choices(words, k=rng.randrange(6))) for _ in range(400)]
    # Only `train` is counted, so the last pass meets known and new texts side by side.
    rows, splits = [{"text": text} for text in texts], {"fractions": {"train": 0.6, "test": 0.4}}
    spec = text_spec(mill, rows, {"tokenizer": "jieba"}, {}, splits=splits)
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
    spec = text_spec(mill, [{"text": "我们研究生命的起源"}, {"text": "北京大学"}], {"tokenizer": "jieba"}, {})
    assert mill.build(spec).column("ids") != [] and "".join(seen).count("北京大学") == 1
    assert mill.build(spec).records() == convert(mill, spec).records
