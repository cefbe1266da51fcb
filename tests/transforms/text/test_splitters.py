"""The rule-based tokenizers and normalization, against plain Python and jieba."""

import random
import re
import unicodedata

import pyarrow as pa
import pytest

from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import BINARY, STRING
from recordmill.transforms.text.splitters import normalize_texts, split_texts

ALPHABET = [*"aZ_09 .,'\t\n\x01\x1c\x7f@[`{/:", *"éßİΣ中，\u3000\xa0\x85\u2028😀²٣ﬁ", "word" * 9, " " * 33]


def random_texts(seed, alphabet=ALPHABET):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet[: rng.choice([20, None])], k=rng.randrange(60))) for _ in range(800)]


def split(texts, tokenizer):
    offsets, tokens = split_texts(pa.array(["skipped", *texts], STRING)[1:], tokenizer)
    return pa.LargeListArray.from_arrays(offsets, tokens.to_array()).to_pylist()


@pytest.mark.parametrize(
    ("tokenizer", "python"),
    [("whitespace", str.split), ("words", re.compile(r"\w+|\S").findall), ("characters", re.compile(r"\S").findall)],
)
def test_splitters_equal_python(tokenizer, python):
    texts = random_texts(1)
    assert split(texts, tokenizer) == [python(text) for text in texts]


def test_combining_marks_stay_in_their_words():
    assert split(["हिन्दी भाषा", "e\u0301!"], "words") == [["हिन्दी", "भाषा"], ["e\u0301", "!"]]


def test_jieba_equals_the_library():
    import rjieba

    texts = [*random_texts(2, [*"我爱北京天安门，。 \r\nab1.%", "研究生命"]), "", "你好\r"]
    assert split(texts, "jieba") == [[word for word in rjieba.cut(text) if word.strip()] for text in texts]


def test_splitters_survive_any_bytes():
    rng = random.Random(3)
    texts = pa.array([rng.randbytes(rng.randrange(40)) for _ in range(2000)], BINARY).view(STRING)
    for tokenizer in ("whitespace", "words", "characters"):
        _, tokens = split_texts(texts, tokenizer)
        assert (tokens.starts < tokens.ends).all()
        assert (tokens.ends[:-1] <= tokens.starts[1:]).all()


@pytest.mark.parametrize("form", ["nfc", "nfkc"])
def test_normalization_equals_python(form):
    texts = random_texts(4, [*ALPHABET, "e\u0301", "ΟΔΟΣ", "한", "Ａ１"])
    options = VocabularyOptions(normalize=form, lowercase=True, digits="zero")
    expected = [re.sub(r"\d", "0", unicodedata.normalize(form.upper(), text).lower()) for text in texts]
    assert normalize_texts(pa.array(texts, STRING), options).to_pylist() == expected
