"""Training BPE and unigram models."""

import io
import random
from collections import Counter

import pytest
import sentencepiece

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from support.texts import text_spec, tokenized

both_kinds = pytest.mark.parametrize("kind", ["bpe", "unigram"])


def random_rows(count=300):
    draw = random.Random(0)
    syllables = ["mi", "ll", "sto", "ne", "gra", "in", "Flo", "ür", "水", "，"]
    words = ["".join(draw.choices(syllables, k=draw.randint(1, 4))) for _ in range(400)]
    return [{"text": " ".join(draw.choices(words, k=draw.randint(0, 9)))} for _ in range(count)]


@both_kinds
def test_a_trained_model_serves_on_its_own(mill, kind):
    rows = [*random_rows(), {"text": "mill\tstone\n\u3000grain <s> </s>"}]
    built = mill.build(text_spec(mill, rows, {"tokenizer": kind, "size": 60}, {"start": True, "end": True}))
    model = sentencepiece.SentencePieceProcessor(str(built.folder / "vocabularies/v.model"))
    assert built.column("ids") == [model.encode(row["text"], add_bos=True, add_eos=True) for row in rows]
    assert (built.tokens("v")[:4], len(built.tokens("v"))) == (["<pad>", "<unk>", "<s>", "</s>"], 64)
    assert built.column("ids")[-1].count(3) == 1
    dataset = open_dataset(built.folder)
    tokenizer = dataset.tokenizer("ids")
    assert [tokenizer.decode(ids) for ids in built.column("ids")[:-1]] == [row["text"] for row in rows[:-1]]
    assert tokenizer.decode(tokenizer.encode("mill\nstone") * 2, whole=True) == " ".join(["<s> mill stone </s>"] * 2)
    assert dataset.transform(rows) == built.records()


@both_kinds
@pytest.mark.parametrize("limit", [("MAX_WORDS", 150), ("MAX_BYTES", 900)])
def test_training_depends_on_the_counts_alone(mill, kind, limit, request, monkeypatch):
    rows, vocabulary = random_rows(), {"tokenizer": kind, "size": 50}
    unlimited = tokenized(mill, rows, vocabulary, {}).vocabularies["v"].model_file
    monkeypatch.setattr(f"recordmill.transforms.text.subword_training.{limit[0]}", limit[1])
    first = tokenized(mill, rows, vocabulary, {}).vocabularies["v"].model_file
    request.getfixturevalue("tiny_pieces")
    built = mill.build(text_spec(mill, rows[::-1], vocabulary, {}), workers=2)
    assert (built.folder / "vocabularies/v.model").read_bytes() == first != unlimited


@pytest.mark.parametrize(("kind", "max_bytes"), [("bpe", 1), ("unigram", 1 << 20), ("unigram", 150_000)])
def test_real_text_is_split_about_as_well_as_by_training_on_its_lines(mill, data, monkeypatch, kind, max_bytes):
    monkeypatch.setattr("recordmill.transforms.text.subword_training.MAX_TEXT_BYTES", max_bytes)
    lines = [line for line in (data / "text/alice_11-0.txt").read_text().splitlines() if line]
    outcome = tokenized(mill, [{"text": line} for line in lines], {"tokenizer": kind, "size": 1000}, {})
    file, settings = io.BytesIO(), {"vocab_size": 1001, "character_coverage": 1.0, "bos_id": -1, "eos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=file, model_type=kind, minloglevel=2, num_threads=1, **settings
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(lines)
    counts = Counter(index for ids in outcome.column("ids") for index in ids)
    assert counts.total() == pytest.approx(sum(map(len, theirs)), rel=0.03 if max_bytes != 150_000 else 0.08)
    assert counts[1] == 0
    assert outcome.vocabularies["v"].counts.tolist() == pytest.approx([counts[index] for index in range(1002)], abs=2)


@both_kinds
@pytest.mark.parametrize("size", [2, 40, 5000])
def test_any_size_suits_a_text_without_spaces(mill, kind, size):
    draw = random.Random(1)
    rows = [{"text": "".join(chr(0x4E00 + int(draw.expovariate(0.02))) for _ in range(2000))} for _ in range(2)]
    outcome = tokenized(mill, rows, {"tokenizer": kind, "size": size}, {})
    assert len(outcome.tokens("v")) <= size + 2
    assert (outcome.statistics["train"]["tokenized"]["ids"]["unknown_share"] == 0) == (size == 5000)


def test_training_prints_nothing(mill):
    spec = text_spec(mill, random_rows(), {"tokenizer": "unigram", "size": 40}, {})
    result = mill.run("preview", mill.spec(spec))
    assert (result.returncode, result.stderr) == (0, "")


@both_kinds
def test_reserved_tokens_keep_their_ids(mill, kind):
    reserved = ["<a,b>", "[END]", "<unk>", "[MASK]", "<pad>"]
    vocabulary = {"tokenizer": kind, "size": 40, "reserved": reserved, "special": {"end": "[END]", "mask": "[MASK]"}}
    outcome = tokenized(mill, [*random_rows(), {"text": "[MASK] <a,b>"}], vocabulary, {"end": True})
    assert outcome.tokens("v")[:5] == reserved
    assert outcome.vocabularies["v"].special == {"pad": 4, "unknown": 2, "end": 1, "mask": 3}
    assert not {0, 3} & set(outcome.column("ids")[-1])


def test_a_model_is_trained_on_train_alone_and_can_be_reused(mill):
    spec = text_spec(mill, random_rows(), {"tokenizer": "bpe", "size": 40, "lowercase": True}, {})
    mill.write("test.jsonl", '{"text": "zzz FLO"}')
    spec["source"]["path"] = {"train": "in.jsonl", "test": "test.jsonl"}
    built = mill.build(spec)
    assert not any("z" in token or "F" in token for token in built.tokens("v"))
    spec["source"]["path"] = "test.jsonl"
    assert mill.build(spec | {"fitted_from": str(built.folder)}).records() == built.records("test")


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [
        ({"tokenizer": "bpe"}, "needs a `size`"),
        ({"tokenizer": "bpe", "size": 9, "stable": True}, "`stable` does not go with `bpe`"),
        ({"tokenizer": "bpe", "size": 9, "reserved": ["<pad>"]}, "needs <unk>"),
        ({"tokenizer": "unigram", "size": 9, "unknown": "characters"}, "its own way with unknown words"),
        ({"tokenizer": {"wordpiece": "absent.txt"}}, "there is no file"),
        ({"tokenizer": {"wordpiece": "in.jsonl"}}, r"has no line \[UNK\]"),
    ],
)
def test_a_vocabulary_that_cannot_work_is_refused(mill, vocabulary, message):
    with pytest.raises(SpecError, match=message):
        tokenized(mill, [{"text": "a"}], vocabulary, {})
