"""`near_dedupe` is checked against exact Jaccard indices."""

import json
import random

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline.preview import preview
from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import InputError, SpecError
from recordmill.transforms.steps.corpus import clusters, duplicates, minhash
from recordmill.transforms.steps.corpus import jaccard as exact
from support.corpora import CHINESE, ENGLISH, dropped_of, jaccard, text_of, texts_source
from support.direct import convert

STEP = {"near_dedupe": {"from": "text"}}


def kept(mill, texts, **options):
    steps = [{"near_dedupe": {"from": "text", **options}}]
    source = texts_source(mill, "in.jsonl", texts)
    return convert(mill, {"source": source, "steps": steps, "features": {"id": "int64"}}).values("id")


def pair_near(draw, words, separator, index):
    """Return two texts whose Jaccard index is just on the hard side of `index`: one has its end and a word replaced."""
    size = draw.randint(100, 300)
    first = draw.choices(words, k=size + 4)
    changed = size * (1 - index) / (1 + index)
    changed = int(changed) if index > 0.8 else int(changed) + 1
    second = first[: len(first) - changed + 5] + draw.choices(words, k=changed - 5)
    second[20] = draw.choice(words)
    return separator.join(first), separator.join(second)


@pytest.mark.parametrize(("words", "separator"), [(ENGLISH, " "), (CHINESE, "")], ids=["english", "chinese"])
@pytest.mark.parametrize(("index", "least", "most"), [(0.9, 0.99, 1), (0.805, 0.92, 1), (0.795, 0, 0)])
def test_the_default_finds_pairs_above_08_and_none_below(mill, words, separator, index, least, most):
    draw = random.Random(5)
    pairs = [pair_near(draw, words, separator, index) for _ in range(600)]
    pairs = [pair for pair in pairs if 0 <= (jaccard(*pair) - index) * (1 if least else -1) < 0.02]
    assert len(pairs) > 500
    ids = kept(mill, [text for pair in pairs for text in pair])
    assert ids[0] == 0 and set(range(0, 2 * len(pairs), 2)) <= set(ids)
    assert least <= (2 * len(pairs) - len(ids)) / len(pairs) <= most


def test_a_pair_at_just_the_similarity_is_dropped_and_one_gram_less_is_not(mill):
    draw = random.Random(9)
    pages = [draw.sample(ENGLISH, 205) for _ in range(200)]
    for shared, dropped in ((160, range(180, 201)), (159, [0])):
        texts = [" ".join(words) for page in pages for words in (page[:184], page[180 - shared : 204])]
        assert jaccard(*texts[:2]) == shared / 200
        assert len(texts) - len(kept(mill, texts)) in dropped


def test_templated_pages_stay_and_the_duplicates_among_them_go(mill, monkeypatch):
    template = " ".join(f"w{number}" for number in range(144))
    pages = [template + "".join(f" p{page}x{number}" for number in range(30)) for page in range(3000)]
    edited = [page.rsplit(" ", 5)[0] + " a b c d e" for page in pages[::30]]
    assert (jaccard(*pages[:2]), round(jaccard(pages[0], edited[0]), 2)) == (0.7, 0.94)
    monkeypatch.setattr(duplicates, "_GRAM_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(exact, "_GRAMS_AT_ONCE", 10_000)
    source = texts_source(mill, "in.jsonl", pages + edited)
    built = mill.build({"source": source, "steps": [STEP], "features": {"id": "int64"}})
    assert built.column("id") == [[number] for number in range(3000)]
    assert [row["match"]["line"] for row in dropped_of(built)] == list(range(1, 3000, 30))


def test_every_dropped_row_reaches_the_similarity_with_a_row_of_its_cluster(mill, request, monkeypatch):
    draw = random.Random(10)
    page = text_of(draw, 30).split() * 2  # An n-gram that repeats counts once.
    texts = [" ".join(draw.choice(ENGLISH) if draw.random() < 0.04 else word for word in page) for _ in range(150)]
    spec = {"source": texts_source(mill, "in.jsonl", texts), "steps": [STEP], "features": {"id": "int64"}}
    pairs = [(row["line"] - 1, row["match"]["line"] - 1) for row in dropped_of(mill.build(spec))]
    assert 30 < len(pairs) < 140
    for row, match in pairs:
        cluster = {match, *(other for other, its_match in pairs if its_match == match)} - {row}
        assert any(jaccard(texts[row], texts[other]) >= 0.8 for other in cluster)
    request.getfixturevalue("tiny_pieces")
    monkeypatch.setattr(exact, "_GRAMS_AT_ONCE", 200)
    assert [(row["line"] - 1, row["match"]["line"] - 1) for row in dropped_of(mill.build(spec, workers=3))] == pairs


def test_short_texts_are_compared_with_their_symbols(mill):
    texts = ["What is 12 + 4?", "What is 12 - 4?", "What is 12 * 4?", "What is 12.4?", "What is 12, 4?", "What is 5!?"]
    texts += ["What is 5?", "Is x < y when x = -3 and y = 2?", "Is x > y when x = 3 and y = -2?", "x != y", "x = y"]
    texts += ["Learn C++", "Learn C#", "\N{THUMBS UP SIGN}", "\N{THUMBS DOWN SIGN}", "It's so"]
    words = text_of(random.Random(1), 20).split()
    texts += [" + ".join(words), " + ".join(words[1:]), " - ".join(words[1:])]
    copies = ["what is 12+4", "LEARN C++!", "\N{THUMBS UP SIGN}", "It\u2019s so.", " - ".join(words)]
    source = texts_source(mill, "in.jsonl", texts + copies)
    built = mill.build({"source": source, "steps": [STEP], "features": {"id": "int64"}})
    assert built.column("id") == [[number] for number in range(len(texts))]


def test_similarity_and_ngram_move_the_line(mill):
    draw = random.Random(2)
    pair = pair_near(draw, ENGLISH, " ", 0.6)
    assert (kept(mill, pair), kept(mill, pair, similarity=0.4)) == ([0, 1], [0])
    pair = pair_near(draw, ENGLISH, " ", 0.9)
    assert kept(mill, [*pair, pair[0].upper()], similarity=1) == [0, 1]
    assert (kept(mill, ["a b c", "c b a"]), kept(mill, ["a b c", "c b a"], ngram=1)) == ([0, 1], [0])


def test_short_texts_are_one_gram_and_texts_without_words_match_nothing(mill):
    texts = ["Hello, world", "\uff28ELLO  WORLD!", "world hello", "hello", "", "", "?!", "?!", None, None, "hello"]
    assert kept(mill, texts) == [0, 2, 3, 4, 5, 6, 7, 8, 9]
    assert kept(mill, ["", "?"]) == [0, 1]


def test_a_chain_is_one_cluster(mill):
    words = text_of(random.Random(3), 600).split()
    texts = [" ".join(words[start : start + 300]) for start in range(0, 300, 5)]
    random.Random(4).shuffle(texts)
    assert min(jaccard(texts[0], text) for text in texts) < 0.4
    assert kept(mill, texts) == [0]


def test_many_copies_and_near_copies_take_linear_work(mill):
    page = text_of(random.Random(6), 80)
    assert kept(mill, [page] * 3000 + [f"{page} {number}" for number in range(3000)]) == [0]
    sketches = np.random.default_rng(0).integers(-(2**63), 2**63, (300_000, minhash.SKETCH_WORDS))
    sketches[-1] = sketches[7]  # All pairs of these, under their one key, would be 45 billion.
    assert sorted(clusters.find_links(np.zeros(len(sketches), np.int64), sketches, 24)[:, 0]) == [7, 299_999]


def test_clusters_are_those_of_a_plain_search_however_the_links_arrive(monkeypatch):
    monkeypatch.setattr(clusters, "_LINKS_AT_ONCE", 20)
    pairs = np.random.default_rng(1).integers(0, 300, (2, 200))
    groups = {node: {node} for node in range(300)}
    for first, second in pairs.T.tolist():
        groups.update(dict.fromkeys(united := groups[first] | groups[second], united))
    tables = [clusters.links_table([part % 2, part]) for part in np.array_split(pairs, 30, axis=1)]
    least = {node: min(group, key=lambda each: (each % 2, each)) for node, group in groups.items()}
    found = clusters.join_clusters(tables, "step")[1]
    assert dict(found.T.tolist()) == {node: first for node, first in least.items() if node != first}


def test_past_the_limit_it_refuses(mill, monkeypatch):
    monkeypatch.setattr(clusters, "MAX_DROPPED", 3)
    assert kept(mill, ["a"] * 2 + ["b"] * 3) == [0, 2]
    with pytest.raises(InputError, match=r"steps\[0\] near_dedupe would drop .* limit of 3 rows"):
        kept(mill, ["a"] * 3 + ["b"] * 3)


def test_it_keeps_a_row_outside_train_and_names_it_as_the_match(mill):
    draw = random.Random(7)
    leaked, twice, own = (text_of(draw, 100) for _ in range(3))
    texts_source(mill, "train.jsonl", [f"<b>{leaked}", twice, own, f"{twice} more"])
    texts_source(mill, "test.jsonl", [leaked, leaked], 10)
    sources = {
        "web": {"format": "jsonl", "path": {"train": "train.jsonl", "test": "test.jsonl"}},
        "more": texts_source(mill, "a.jsonl", [own.upper()], 20),
    }
    built = mill.build({"sources": sources, "steps": [STEP], "features": {"id": "int64"}})
    assert (built.column("id"), built.column("id", "test")) == ([[1], [2]], [[10]])
    assert dropped_of(built) == [
        {"file": file, "line": line, "step": "steps[0] near_dedupe", "match": {"file": other, "line": other_line}}
        for file, line, other, other_line in [
            ("train.jsonl", 1, "test.jsonl", 1),
            ("train.jsonl", 4, "train.jsonl", 2),
            ("test.jsonl", 2, "test.jsonl", 1),
            ("a.jsonl", 1, "train.jsonl", 3),
        ]
    ]
    assert (built.manifest["rows"]["filtered"], built.manifest["rejected_files"]) == (4, [])
    report = (built.folder / "report.html").read_text()
    assert f"dropped: train.jsonl, line 1</span><code>&lt;b&gt;{leaked[:50]}" in report
    assert f"matches: test.jsonl, line 1</span><code>{leaked[:50]}" in report
    assert open_dataset(built.dataset).transform({"_source": "web", "id": 3}) == {"id": 3}


def test_the_result_is_the_same_however_the_work_is_cut(mill, request):
    draw = random.Random(8)
    bases = [text_of(draw, 40).split() for _ in range(12)]

    def variant():
        words = list(draw.choice(bases))
        words[draw.choice([0, 1, 2, 3, -1])] = draw.choice(ENGLISH[:3])
        return " ".join(words)

    rows = [{"id": index, "parts": [variant() for _ in range(draw.randint(0, 3))]} for index in range(60)]
    mill.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    spec = {
        "source": {"format": "jsonl", "path": "in.jsonl"},
        "vocabularies": {"words": {"tokenizer": "words"}},
        "steps": [
            {"explode": "parts"},
            {"near_dedupe": {"from": "parts", "similarity": 0.9}},
            {"tokenize": {"from": "parts", "to": "ids", "vocabulary": "words"}},
        ],
        "features": {"id": "int64", "parts": "string", "ids": {"type": "int64", "shape": [-1]}},
        "splits": {"fractions": {"train": 0.7, "test": 0.3}},
        "output": {"shuffle": True},
    }
    whole = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    cut = mill.build(spec, workers=3)
    assert whole.content() == cut.content()
    assert dropped_of(whole) == dropped_of(cut)
    assert 20 < len(dropped_of(cut)) == cut.manifest["steps"][3]["filtered"]
    words = {word for [text] in cut.column("parts") for word in text.decode().split()}
    assert set(cut.tokens("words")) == words | {"<pad>", "<unk>"}
    sections = [(each.folder / "report.html").read_text().partition('id="dropped"')[2] for each in (whole, cut)]
    assert sections[0] == sections[1] and sections[0].count("matches: ") == 5


def test_it_needs_text_and_a_preview_says_that_it_saw_a_sample(mill):
    source = texts_source(mill, "in.jsonl", ["a", "a", "b"])
    with pytest.raises(SpecError, match=r"near_dedupe: this compares words, but the column holds int64"):
        convert(mill, {"source": source, "steps": [{"near_dedupe": {"from": "id"}}], "features": {"id": "int64"}})
    found = preview(resolve_spec(mill.spec({"source": source, "steps": [STEP], "features": {"id": "int64"}})), 5, 2)
    assert (found.made, found.filtered) == (1, 1)
    assert found.notes == ["steps[0] near_dedupe saw only the sample; in the build, later rows take part too"]
