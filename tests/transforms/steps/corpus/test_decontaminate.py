"""`decontaminate` is checked against sets of n-grams in plain Python."""

import json
import random

import pytest

from recordmill.pipeline import build
from recordmill.schemas import InputError, SpecError
from recordmill.transforms.steps.corpus import decontaminate
from support.corpora import dropped_of, grams_of, text_of, texts_source, words_of
from support.direct import convert


def spec_of(mill, texts, items, **options):
    step = {"from": "text", "source": texts_source(mill, "items.jsonl", items), **options}
    source = texts_source(mill, "in.jsonl", texts)
    return {"source": source, "steps": [{"decontaminate": step}], "features": {"id": "int64"}}


def clean_rows(texts, items, ngram):
    runs = {run for item in items for run in grams_of(item, ngram) if len(run) >= min(ngram, 4)}
    lengths, wholes = {len(run) for run in runs}, {tuple(words_of(item, symbols=True)) for item in items} - {()}
    return [
        at
        for at, text in enumerate(texts)
        if tuple(words_of(text, symbols=True)) not in wholes
        and not any(grams_of(text, length) & runs for length in lengths)
    ]


@pytest.mark.parametrize("ngram", [13, 8, 3, 20])
def test_random_overlaps_are_found_exactly(mill, ngram):
    draw = random.Random(ngram)
    items = [text_of(draw, draw.randint(0, 25)) for _ in range(60)]
    texts = []
    for _ in range(600):
        words = draw.choice(items).upper().split()
        part = words[draw.choice([0, 0, 1, 5]) : draw.choice([None, None, -1, -5])]
        texts.append(
            " ".join([text_of(draw, draw.choice([0, 9])), ", ".join(part), text_of(draw, draw.choice([0, 9]))])
        )
    expected = clean_rows(texts, items, ngram)
    assert 50 < len(expected) < 550
    assert convert(mill, spec_of(mill, texts, items, ngram=ngram)).values("id") == expected


def test_chinese_characters_are_words(mill):
    item = "".join(map(chr, range(0x4E00, 0x4E14)))
    texts = [f"x{item[2:8]}\uff0c{item[8:15]}y", f"x{item[2:14]}y", None]
    assert convert(mill, spec_of(mill, texts, [item])).values("id") == [1, 2]


def test_short_items_are_matched_whole_and_the_shortest_only_by_equal_texts(mill):
    items = ["Who wrote the novel Moby Dick?", "Name the largest planet", "Capital of Peru?", "12 + 4", "Yes", ""]
    dirty = ["Quiz: who wrote the novel 'Moby Dick'? Melville.", "1. Name the largest planet.", "capital of PERU"]
    dirty += ["12+4", "yes!"]
    clean = ["Who wrote the novel Emma?", "Name the largest", "The capital of Peru is Lima", "12 - 4", "Yes sir", ""]
    built = mill.build(spec_of(mill, dirty + clean, items))
    assert built.column("id") == [[number] for number in range(5, 11)]
    assert [row["match"]["line"] for row in dropped_of(built)] == [1, 2, 3, 4, 5]
    assert built.manifest["warnings"] == []


@pytest.mark.parametrize("first", [0xE01, 0xE99, 0x1780, 0x1000], ids=["thai", "lao", "khmer", "burmese"])
def test_an_item_is_found_in_a_script_without_spaces(mill, first):
    draw = random.Random(first)
    item, before, after = ("".join(chr(first + draw.randrange(7)) for _ in range(30)) for _ in range(3))
    assert mill.build(spec_of(mill, [before + item + after, before + after], [item])).column("id") == [[1]]


def test_real_questions_are_found_in_a_corpus(mill, data):
    path = data / "jsonl" / "gsm8k_test.jsonl"
    questions = [json.loads(line)["question"] for line in path.read_text().splitlines()[:200]]
    texts = [f"Homework {number}: {question.upper()}" for number, question in enumerate(questions)]
    assert min(map(len, map(words_of, questions))) >= 8
    assert convert(mill, spec_of(mill, texts, questions[::2])).values("id") == clean_rows(texts, questions[::2], 13)


def test_it_works_on_train_and_names_each_match(mill, request):
    draw = random.Random(1)
    items = [text_of(draw, 30) for _ in range(40)]
    texts = [f"{text_of(draw, 150)} {items[n % 40][: 200 * (n % 3 == 0)]}" for n in range(90)]
    mill.write("items.csv", "question\n" + "\n".join([*items, items[0], "too short"]) + "\n")
    texts_source(mill, "train.jsonl", texts)
    texts_source(mill, "test.jsonl", items[:2])
    step = {"from": "text", "source": {"format": "csv", "path": "items.csv"}, "column": "question"}
    spec = {
        "source": {"format": "jsonl", "path": {"train": "train.jsonl", "test": "test.jsonl"}},
        "vocabularies": {"words": {"tokenizer": "words"}},
        "steps": [{"decontaminate": step}, {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
        "features": {"id": "int64", "ids": {"type": "int64", "shape": [-1]}},
    }
    whole = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    cut = mill.build(spec, workers=3)
    assert whole.content() == cut.content()
    assert (cut.column("id"), cut.column("id", "test")) == ([[n] for n in range(90) if n % 3], [[0], [1]])
    assert set(cut.tokens("words")[2:]) == {word for n, text in enumerate(texts) if n % 3 for word in text.split()}
    assert dropped_of(cut) == [
        {"file": "train.jsonl", "line": n + 1, "step": "steps[0] decontaminate", "match": match}
        for n in range(0, 90, 3)
        for match in [{"file": "items.csv", "line": n % 40 + 2}]
    ]
    assert cut.manifest["warnings"] == []
    sections = [(each.folder / "report.html").read_text().partition('id="dropped"')[2] for each in (whole, cut)]
    assert sections[0] == sections[1]
    assert [sections[0].count(items[n][:150]) for n in (0, 3, 6, 9, 12, 15)] == [2, 2, 2, 2, 2, 0]
    step["splits"] = ["test"]
    found = convert(mill, spec)
    assert (len(found.records), found.splits["test"]) == (90, [])


def test_new_items_make_a_new_version(mill):
    texts = [text_of(random.Random(seed), 20) for seed in range(3)]
    results = [build(mill.spec(spec_of(mill, texts, texts[:count])), mill.folder / "out") for count in (1, 2)]
    assert [result.manifest.records for result in results] == [2, 1]


def test_a_key_that_first_shows_late_is_still_read_after_it(mill):
    spec = spec_of(mill, [], [text_of(random.Random(0), 20)])
    rows = [{"text": "x" * 100}] * 4000 + [{"text": "y", "id": 5}]
    mill.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    spec["steps"].append({"filter": "id = 5"})
    assert convert(mill, spec).values("id") == [5]


def test_it_goes_with_stratified_splits(mill):
    texts = [text_of(random.Random(seed), 20) for seed in range(20)]
    spec = spec_of(mill, texts, texts)
    spec["steps"].insert(0, {"derive": {"kind": "id % 2"}})
    found = convert(mill, {**spec, "splits": {"fractions": {"train": 0.8, "test": 0.2}, "stratify": "kind"}})
    assert (len(found.records), len(found.splits["test"])) == (0, 4)


def test_mistakes_are_refused(mill, monkeypatch):
    texts = [text_of(random.Random(0), 20)]
    with pytest.raises(SpecError, match=r"decontaminate\.column: .*'txt'.*text"):
        convert(mill, spec_of(mill, texts, texts, column="txt"))
    with pytest.raises(SpecError, match=r"decontaminate\.column: this compares words"):
        convert(mill, spec_of(mill, texts, texts, column="id"))
    with pytest.raises(SpecError, match=r"decontaminate\.splits: .*'test'"):
        convert(mill, spec_of(mill, texts, texts, splits="test"))
    for items in ([None], ["", "?"]):
        with pytest.raises(InputError, match="so nothing could match"):
            mill.build(spec_of(mill, texts, items))
    monkeypatch.setattr(decontaminate, "MAX_NGRAMS", 7)
    with pytest.raises(InputError, match=r"has 8 n-grams.* limit is 7"):
        convert(mill, spec_of(mill, texts, texts))
