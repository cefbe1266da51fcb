"""Text to ids: the options of a vocabulary and of the step."""

import pytest

from support.direct import convert
from support.texts import IDS, spelled, tokenize_lines

TEXT = "b a é b\r\nb 12 Z <pad> a\r\n7\r\n"


@pytest.mark.parametrize(
    ("vocabulary", "tokens", "rows"),
    [
        ({}, "<pad> <unk> b a 12 7 Z é", ["b a é b", "b 12 Z <unk> a", "7"]),
        ({"size": 3}, "<pad> <unk> b a 12", ["b a <unk> b", "b 12 <unk> <unk> a", "<unk>"]),
        ({"size": 2, "order": "alphabetical", "unknown": "drop"}, "<pad> <unk> a b", ["b a b", "b a", ""]),
        (
            {"min_count": 2, "digits": "token"},
            "<pad> <unk> <num> b a",
            ["b a <unk> b", "b <num> <unk> <unk> a", "<num>"],
        ),
        ({"lowercase": True, "digits": "zero"}, "<pad> <unk> b a 0 00 z é", ["b a é b", "b 00 z <unk> a", "0"]),
        ({"reserved": ["?", "a"], "special": {"unknown": "?"}, "size": 1}, "? a b", ["b ? ? b", "b ? ? ? ?", "?"]),
        ({"tokens": ["a", "<unk>", "b"]}, "a <unk> b", ["b a <unk> b", "b <unk> <unk> <unk> a", "<unk>"]),
        ({"tokens": ["7", "x"]}, "7 x", ["7"]),
    ],
)
def test_vocabulary_options(mill, vocabulary, tokens, rows):
    outcome = tokenize_lines(mill, TEXT, vocabulary)
    assert (" ".join(outcome.tokens("v")), spelled(outcome)) == (tokens, rows)
    assert [reason for _, reason in outcome.reasons] == ["unknown_token"] * (3 - len(rows))


@pytest.mark.parametrize(
    ("step", "rows"),
    [
        ({"max_length": 2}, ["b a", "b <unk>", "<unk>"]),
        ({"max_length": 4, "start": True, "end": True}, ["<s> b a </s>", "<s> b <unk> </s>", "<s> <unk> </s>"]),
        ({"max_length": 3, "end": True, "pad": True}, ["b a </s>", "b <unk> </s>", "<unk> </s> <pad>"]),
        ({"min_length": 2, "start": True, "max_length": 2}, ["<s> b", "<s> b"]),
        ({"max_unknown": 0.25}, ["b a <unk> b"]),
    ],
)
def test_step_options(mill, step, rows):
    outcome = tokenize_lines(mill, TEXT, {"size": 2}, step)
    assert spelled(outcome) == rows
    assert outcome.stages["steps[0] tokenize"].filtered == 3 - len(rows)


def test_token_statistics_are_taken_before_truncation(mill):
    figures = tokenize_lines(mill, TEXT, {"size": 2}, {"max_length": 5, "end": True}).statistics["train"]["tokenized"][
        "ids"
    ]
    assert [figures[key] for key in ("total", "longest", "mean_length")] == [10, 5, 10 / 3]
    assert (figures["truncated_share"], figures["unknown_share"]) == (1 / 3, 0.5)


def test_unknown_words_fall_back_to_characters(mill):
    outcome = tokenize_lines(mill, "北京 北京 上海\n海", {"min_count": 2, "unknown": "characters"})
    assert spelled(outcome) == ["北京 北京 上 海", "海"]
    capped = tokenize_lines(mill, "ab ab cd cd cd", {"size": 5, "unknown": "characters"})
    assert (spelled(capped), len(capped.tokens("v"))) == (["a b a b cd cd cd"], 7)


def test_lists_of_tokens_and_of_texts(mill):
    spec = {
        "source": {"format": "lines", "path": mill.write("in.txt", "B|O x|O").name, "lists": {"text": "|"}},
        "vocabularies": {"tags": {"reserved": ["O"]}, "ready": {"tokenizer": "none"}, "v": {"tokenizer": "words"}},
        "steps": [
            {"lookup": {"from": "text", "to": "tags", "vocabulary": "tags"}},
            {"tokenize": {"from": "text", "to": "ready", "vocabulary": "ready", "end": True}},
            {"tokenize": {"from": "text", "to": "nested", "vocabulary": "v"}},
        ],
        "feature_lists": {"tags": "int64", "ready": "int64", "nested": IDS},
    }
    assert convert(mill, spec).records == [
        {"tags": [[1], [2], [0]], "ready": [[3], [5], [4], [2]], "nested": [[3], [2, 4], [2]]}
    ]


@pytest.mark.parametrize("vocabulary", [{}, {"tokens": ["cat", "dog"]}])
def test_empty_text_is_no_label(mill, vocabulary):
    mill.write("in.csv", "n,label\n1,cat\n2,\n3,dog\n")
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "vocabularies": {"v": vocabulary},
        "steps": [{"lookup": {"from": "label", "to": "label", "vocabulary": "v"}}],
        "features": {"label": "int64"},
    }
    built = mill.build(spec | {"checks": {"max_rejected": 1}})
    assert (built.tokens("v"), built.column("label")) == (["cat", "dog"], [[0], [1]])
    assert [(reject["line"], reject["reason"]) for reject in built.rejects] == [(3, "missing_value")]
    assert convert(mill, spec | {"features": {"label": {"type": "int64", "default": -1}}}).values("label") == [0, -1, 1]
    assert convert(mill, spec | {"vocabularies": {"v": {"tokens": ["cat", "dog", ""]}}}).values("label") == [0, 2, 1]
    assert convert(mill, spec | {"vocabularies": {"v": {"reserved": ["<unk>"]}}}).rejects == []
