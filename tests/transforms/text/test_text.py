"""Tokenizers, vocabularies and ids, against plain Python and the libraries themselves."""

import io
import json
import random
import re
import unicodedata
from collections import Counter

import pyarrow as pa
import pytest

from recordmill.schemas import SpecError
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import BINARY, STRING
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.files import load_vocabulary, save_vocabulary
from recordmill.transforms.text.splitters import prepare, split_texts
from recordmill.transforms.text.table import TokenTable
from support.direct import convert

IDS = {"ids": {"type": "int64", "shape": [-1]}}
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
    assert prepare(pa.array(texts, STRING), options).to_pylist() == expected


def test_the_table_compares_whole_tokens():
    rng = random.Random(5)
    tokens = [
        b"prefix--"[: rng.choice([0, 8])] + bytes(rng.choices(b"\0a", k=rng.randrange(19))) for _ in range(30_000)
    ]
    table = TokenTable()
    table.add(Spans.of(pa.array(tokens[:20_000], BINARY)))
    counts = Counter(tokens[:20_000])
    assert dict(zip(table.tokens.view(BINARY).to_pylist(), table.values.tolist(), strict=True)) == counts
    assert table.lookup(Spans.of(pa.array(tokens, BINARY))).tolist() == [counts.get(token, -1) for token in tokens]


def tokenize(mill, text, vocabulary, step=(), **more):
    mill.write("in.txt", text)
    spec = {
        "source": {"format": "lines", "path": "in.txt"},
        "vocabularies": {"v": vocabulary if "tokenizer" in vocabulary else {"tokenizer": "whitespace", **vocabulary}},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "v", **dict(step)}}],
        "features": IDS,
    }
    return convert(mill, {**spec, **more})


def spelled(outcome, split="train"):
    return [" ".join(outcome.tokens("v")[index] for index in record["ids"]) for record in outcome.splits[split]]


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
    outcome = tokenize(mill, TEXT, vocabulary)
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
    outcome = tokenize(mill, TEXT, {"size": 2}, step)
    assert spelled(outcome) == rows
    assert outcome.stages["steps[0] tokenize"].filtered == 3 - len(rows)


def test_token_statistics_are_taken_before_truncation(mill):
    figures = tokenize(mill, TEXT, {"size": 2}, {"max_length": 5, "end": True}).statistics["train"]["tokenized"]["ids"]
    assert [figures[key] for key in ("total", "longest", "mean_length")] == [10, 5, 10 / 3]
    assert (figures["truncated_share"], figures["unknown_share"]) == (1 / 3, 0.5)


def test_unknown_words_fall_back_to_characters(mill):
    outcome = tokenize(mill, "北京 北京 上海\n海", {"min_count": 2, "unknown": "characters"})
    assert spelled(outcome) == ["北京 北京 上 海", "海"]
    capped = tokenize(mill, "ab ab cd cd cd", {"size": 5, "unknown": "characters"})
    assert (spelled(capped), len(capped.tokens("v"))) == (["a b a b cd cd cd"], 7)


def test_counts_come_from_train_and_labels_from_every_split(mill):
    mill.write("train.csv", "text,label\nx y,b\ny,10\n")
    mill.write("test.csv", "text,label\nz z z,a\n")
    spec = {
        "source": {"format": "csv", "path": {"test": "test.csv", "train": "train.csv"}},
        "vocabularies": {"v": {"tokenizer": "words"}, "labels": {}},
        "steps": [
            {"tokenize": {"from": "text", "to": "ids", "vocabulary": "v"}},
            {"filter": "len(ids) > 1 AND vocabulary_size('v') = 4"},
            {"lookup": {"from": "label", "to": "label", "vocabulary": "labels"}},
        ],
        "features": {**IDS, "label": "int64"},
    }
    outcome = convert(mill, spec)
    assert (outcome.tokens("v"), outcome.tokens("labels")) == (["<pad>", "<unk>", "y", "x"], ["10", "a", "b"])
    assert outcome.splits == {"test": [{"ids": [1, 1, 1], "label": [1]}], "train": [{"ids": [3, 2], "label": [2]}]}


def test_rejected_rows_are_not_counted(mill):
    mill.write("in.csv", "text,n\nkept,1\nlost,x\n")
    more = {"source": {"format": "csv", "path": "in.csv"}, "features": {**IDS, "n": "int64"}}
    assert tokenize(mill, "", {}, checks={"max_rejected": 1}, **more).tokens("v") == ["<pad>", "<unk>", "kept"]


def test_lists_of_tokens_and_of_texts(mill):
    spec = {
        "source": {"format": "lines", "path": mill.write("in.txt", "B|O x|O").name, "lists": {"text": "|"}},
        "vocabularies": {"tags": {"reserved": ["O"]}, "ready": {"tokenizer": "none"}, "v": {"tokenizer": "words"}},
        "steps": [
            {"lookup": {"from": "text", "to": "tags", "vocabulary": "tags"}},
            {"tokenize": {"from": "text", "to": "ready", "vocabulary": "ready", "end": True}},
            {"tokenize": {"from": "text", "to": "nested", "vocabulary": "v"}},
        ],
        "feature_lists": {"tags": "int64", "ready": "int64", "nested": IDS["ids"]},
    }
    assert convert(mill, spec).records == [
        {"tags": [[1], [2], [0]], "ready": [[3], [5], [4], [2]], "nested": [[3], [2, 4], [2]]}
    ]


def test_awkward_values_keep_their_ids_through_files_and_tensorflow(mill):
    import tensorflow as tf

    values = ["a\n", "a\nb", "a\rb", "a\tb", " ", "plain", "中"]
    mill.write("in.csv", "n,value\n" + "".join(f'1,"{value}"\n' for value in values))
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "vocabularies": {"v": {}},
        "steps": [{"lookup": {"from": "value", "to": "id", "vocabulary": "v"}}],
        "features": {"id": "int64"},
    }
    counted = convert(mill, spec)
    assert counted.values("id") == [sorted(values).index(value) for value in values]
    path = mill.folder / save_vocabulary(counted.vocabularies["v"], str(mill.folder), "v").path
    assert load_vocabulary(str(mill.folder), "v").tokens.to_pylist() == sorted(values)
    assert convert(mill, {**spec, "vocabularies": {"v": {"file": str(path)}}}).values("id") == counted.values("id")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(str(path), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    assert tf.lookup.StaticHashTable(lines, -1)[tf.constant(values[3:])].numpy().tolist() == counted.values("id")[3:]


@pytest.mark.parametrize(
    ("vocabulary", "step", "message"),
    [
        ({"tokens": ["a"]}, {"end": True}, "`end` needs the token '</s>'"),
        ({"tokens": ["a", "b", "a"]}, {}, "'a' is given twice, as item 1 and item 3"),
        ({"tokens": ["a"], "special": {"pad": "[PAD]"}}, {}, "needs the token '[PAD]'"),
        ({"file": "absent.txt"}, {}, "cannot read"),
        ({"tokenizer": None}, {}, "use `lookup`"),
        ({"tokenizer": {"sentencepiece": "in.txt"}}, {}, "in.txt is not a sentencepiece model"),
        ({"tokenizer": {"huggingface": "absent.json"}}, {}, "there is no file"),
    ],
)
def test_vocabulary_errors(mill, vocabulary, step, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        tokenize(mill, "a", vocabulary, step)


def test_a_missing_extra_is_reported_with_its_command(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.runtime.extras.find_spec", lambda name: None)
    with pytest.raises(SpecError, match=r"pip install 'recordmill\[jieba\]'"):
        tokenize(mill, "a", {"tokenizer": "jieba"})


def test_sentencepiece_brings_its_own_ids(mill):
    import sentencepiece

    texts, model = [f"row {n} of the small corpus" for n in range(50)], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=30, minloglevel=2
    )
    mill.write("m.model", model.getvalue())
    outcome = tokenize(mill, "the row 7\n中", {"tokenizer": {"sentencepiece": "m.model"}}, {"start": True, "end": True})
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert outcome.column("ids") == library.encode(["the row 7", "中"], add_bos=True, add_eos=True)
    assert outcome.vocabularies["v"].decode(outcome.column("ids")[0]) == "the row 7"


def test_a_huggingface_file_brings_its_own_ids(mill):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "un": 4, "##do": 5}
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 9,
    }
    added = [{"id": vocab[token], "content": token, "special": True, **flags} for token in list(vocab)[:4]]
    content = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {**model, "vocab": vocab},
    }
    mill.write("tokenizer.json", json.dumps(content))
    step = {"start": True, "end": True, "pad": True, "max_length": 6}
    vocabulary = {"tokenizer": {"huggingface": "tokenizer.json"}, "special": {"start": "[CLS]", "end": "[SEP]"}}
    outcome = tokenize(mill, "undo x", vocabulary, step)
    assert outcome.column("ids") == [[2, 4, 5, 1, 3, 0]]
    assert outcome.statistics["train"]["tokenized"]["ids"]["unknown_share"] == 1 / 3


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
