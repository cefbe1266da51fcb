"""Words are checked against the rule in plain Python, by which of them have equal hashes."""

import random

import pyarrow as pa
import pytest

from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.text.word_hashes import word_hashes
from support.corpora import words_of

PIECES = [*"abzAZ09 \n_'-.@[`{/:=\0", "word", "WORD", "x" * 15, "X" * 16, "long" * 9, " " * 33]
PIECES += [*"\u00e9\u00c9e\u0301\u0323\u0338\u00df\u1e9e\u0130\u0131\u03a3\u03c3\u03c2\u0391\u212a\u212b\u00b5"]
PIECES += [*"\ufb01\u00bd\u2122\u2026\u00a0\u2019\uff21\uff11\uff0c\u00b2\u2460\u33c2\u00a8\u200d\ufe0f\u2764"]
PIECES += [*"\u4e2d\u6587\u304b\u3099\u30ab\uff76\uff9e\u30fc\u3005\u30fb\uf900\u2f00\U00020000\U0002f800"]
PIECES += [*"\u1100\u1161\u11a8\uac00\u3131\u314f\u0915\u093f\u094d\u0958\u0e01\u0e33\u0627\u0653\U0001d400\U0001f600"]


def check(texts, symbols=False):
    offsets, hashes = word_hashes(pa.array(["skipped", *texts], STRING)[1:], symbols=symbols)
    pairs = set()
    for text, start, end in zip(texts, offsets, offsets[1:], strict=False):
        words = words_of(text or "", symbols)
        assert len(words) == end - start, ascii(text)
        pairs.update(zip(words, hashes[start:end].tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({value for _, value in pairs})


@pytest.mark.parametrize("pieces", [[each for each in PIECES if each.isascii()], PIECES], ids=["ascii", "any"])
def test_random_texts_have_the_words_of_the_rule(pieces):
    draw = random.Random(1)
    check([None, *("".join(draw.choices(pieces, k=draw.choice([0, 1, 2, 3, 5, 40]))) for _ in range(6000))])


def test_symbols_are_words_on_request():
    draw = random.Random(2)
    pieces = [*"ab A15.,:!?;'\"=+-*#<(\n\u00e9\u0301\u2019\u2013\u2212\u00d7\u3002\u4e2d\u0e01\u2026\u2764\ufe0f\uff0b"]
    check(["".join(draw.choices(pieces, k=draw.choice([0, 1, 2, 3, 5, 40]))) for _ in range(4000)], symbols=True)
    check([f"a{chr(point)}b {chr(point)}" for point in range(0x3000)], symbols=True)
    check(["+" * 500], symbols=True)


def test_a_word_at_the_very_end_of_the_data():
    for size in range(1, 70):
        check(["a" * size + " ", "A" * size])


def test_every_character_of_the_first_plane_folds_as_python_does():
    points = [point for point in range(0x80, 0x10000) if not 0xD800 <= point < 0xE000]
    differing = range(0x3021, 0x303D)  # Some numerals and marks of repetition, whose names do not tell their script.
    check([f"a{chr(point)}b {chr(point)}" for point in points if point not in differing])


def test_real_texts(data):
    lines = (data / "chinese" / "asap_dev_sample.csv").read_text().split("\n")[:200]
    lines += (data / "jsonl" / "iiw400.jsonl").read_text().split("\n")[:50]
    assert len(lines) > 100
    check(lines)


def test_the_texts_of_a_list_follow_one_another():
    lists = word_hashes(pa.array([["a b", None, "c"], None, [], ["d"]], pa.large_list(STRING)))
    texts = word_hashes(pa.array(["a b c", "", "", "d"], STRING))
    assert [part.tolist() for part in lists] == [part.tolist() for part in texts]
