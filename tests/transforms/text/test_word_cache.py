"""The word cache changes no id. The reference is the library, given each whole text."""

import random

import pytest

from support.texts import WORDPIECES, text_spec

AWKWARD = [
    *("mill", "Mill", "wheat:", "é", "e\u0301", "\u0301", "İ", "ΟΔΟΣ", "ﬁ", "磨坊", "한글", "🌾", "x" * 101, "don't"),
    *("[SEP]", "[sep]", "[MASK]", "[", "SEP]", "##a", "\x00", "\ufffd", "\u200b", "\u00ad", "\x1c", "\x85", "\x0b"),
    *(" ", " ", " ", "  ", "\t", "\n", "\r\n", "\x0c", "\u00a0", "\u2028", "\u3000"),
]


def awkward_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.randrange(25))) for _ in range(count)]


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
    built = mill.build(text_spec(mill, [{"text": text} for text in texts], vocabulary, {}))
    library = tokenizers.Tokenizer.from_file(str(built.folder / "vocabularies" / "v.model")).compile()
    assert built.column("ids") == [list(each.ids) for each in library.encode_batch(texts, add_special_tokens=False)]
