"""The `mask` step, against BERT's rules."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from recordmill.schemas.errors import SpecError
from recordmill.transforms.rows import batch as batches
from support.direct import convert
from support.packing import LISTS, write_rows
from support.texts import letter_pieces

PAD, UNKNOWN, START, END, MASK = range(5)
TOKENS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", *(f"w{index}" for index in range(5, 1000))]
FEATURES = {"ids": LISTS, "m_positions": LISTS, "m_ids": LISTS, "m_weights": LISTS | {"type": "float32"}}
TOKENIZE = {"from": "text", "to": "ids", "vocabulary": "words"}


def mask_spec(source, *before, most=20, **options):
    return {
        "source": source,
        "vocabularies": {"words": {"tokenizer": "whitespace", "tokens": TOKENS}},
        "steps": [*before, {"mask": {"from": "ids", "prefix": "m", "vocabulary": "words", "most": most, **options}}],
        "features": dict(FEATURES),
    }


def chosen_of(record):
    """The masked positions, after a check of the form of the three lists."""
    count, most = int(sum(record["m_weights"])), len(record["m_weights"])
    assert record["m_weights"] == [1] * count + [0] * (most - count)
    assert record["m_positions"][count:] == record["m_ids"][count:] == [0] * (most - count)
    assert record["m_positions"][:count] == sorted(set(record["m_positions"][:count]))
    return record["m_positions"][:count]


def restored(record):
    ids = list(record["ids"])
    for position, original in zip(chosen_of(record), record["m_ids"], strict=False):
        ids[position] = original
    return ids


@pytest.mark.parametrize(("rate", "most"), [(0.15, 20), (0.5, 7), (1, 200), (0.01, 1)])
def test_the_right_number_of_ordinary_ids_is_chosen(mill, rate, most):
    rng = random.Random(most)
    rows = [[rng.choice([UNKNOWN, END, *rng.sample(range(5, 1000), 4)]) for _ in range(size)] for size in range(160)]
    outcome = convert(mill, mask_spec(write_rows(mill, [{"ids": ids} for ids in rows]), rate=rate, most=most))
    for ids, record in zip(rows, outcome.records, strict=True):
        chosen = chosen_of(record)
        assert len(chosen) == min(most, max(1, round(rate * len(ids))), sum(index > MASK for index in ids))
        assert all(ids[position] > MASK for position in chosen)
        assert restored(record) == ids
        assert len(record["m_weights"]) == most


def test_positions_are_uniform_and_fates_are_80_10_10(mill):
    outcome = convert(mill, mask_spec(write_rows(mill, [{"ids": [7] * 40}] * 4000), rate=0.25))
    chosen = [(position, record["ids"][position]) for record in outcome.records for position in chosen_of(record)]
    places, fates = Counter(position for position, _ in chosen), Counter(index for _, index in chosen)
    assert len(places) == 40 and all(880 < count < 1120 for count in places.values())
    assert fates.pop(MASK) == pytest.approx(32000, abs=350)
    assert fates.pop(7) == pytest.approx(4000, abs=250)
    assert len(fates) > 950 and max(fates) < 1000 and max(fates.values()) < 20


def test_draws_follow_the_seed_and_the_position_but_not_the_batches(mill, monkeypatch):
    source = write_rows(mill, [{"ids": list(range(5, 105)), "copy": [1, 2, 3]}] * 30)
    spec = mask_spec(source, {"explode": "copy"})
    first, other = (convert(mill, spec | {"seed": seed}).records for seed in (1, 2))
    assert len({tuple(chosen_of(record)) for record in first + other}) == 180
    monkeypatch.setattr(batches, "BATCH_BYTES", 1000)
    assert convert(mill, spec | {"seed": 1}).records == first


def test_two_steps_on_one_row_choose_differently(mill):
    earlier = {"mask": {"from": "copy", "vocabulary": "words", "most": 20}}
    spec = mask_spec(write_rows(mill, [{"ids": list(range(5, 105))}]), {"derive": {"copy": "ids"}}, earlier)
    spec["features"]["masked_lm_positions"] = LISTS
    [record] = convert(mill, spec).records
    assert record["masked_lm_positions"] != record["m_positions"]


@pytest.mark.parametrize(
    "padding",
    [
        [{"tokenize": TOKENIZE | {"max_length": 100, "pad": True}}],
        [{"tokenize": TOKENIZE}, {"pack": {"columns": "ids", "length": 100, "how": "whole", "fill": {"ids": 9}}}],
        [{"tokenize": TOKENIZE | {"max_length": 100, "pad": True}}, {"group": {"by": "ids"}}],
        [{"tokenize": TOKENIZE | {"max_length": 100, "pad": True}}, {"window": {"by": "ids", "size": 1}}],
        [{"derive": {"ids": "list_resize([9 FOR x IN range(20)], 100, 0)"}}],
    ],
)
def test_padding_is_neither_counted_nor_chosen(mill, padding):
    copies = [{"derive": {"copy": "range(50)"}}, {"explode": "copy"}]
    outcome = convert(mill, mask_spec(write_rows(mill, [{"text": "w9 " * 20}]), *padding, *copies))
    assert len(outcome.records) == 50
    assert all(len(chosen_of(record)) == 3 and max(chosen_of(record)) < 20 for record in outcome.records)
    assert outcome.statistics["train"]["source_rows"] == 1


def test_a_counted_vocabulary_reserves_the_mask_token(mill):
    spec = mask_spec(write_rows(mill, [{"text": "a b c d"}] * 20), {"tokenize": TOKENIZE}, rate=1)
    outcome = convert(mill, spec | {"vocabularies": {"words": {"tokenizer": "whitespace"}}})
    assert outcome.tokens("words") == ["<pad>", "<unk>", "<mask>", "a", "b", "c", "d"]
    assert Counter(index for ids in outcome.column("ids") for index in ids).most_common(1)[0][0] == 2
    assert outcome.plan.features["m_ids"].vocabulary == "words"


def test_whole_words_are_chosen_whole(mill):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "##x"]
    mill.write("vocab.txt", "\n".join(tokens) + "\n")
    rng = random.Random(0)
    texts = [" ".join(rng.choice("ab") + "x" * rng.choice([0, 0, 1, 4]) for _ in range(12)) for _ in range(200)]
    tokenize = {"tokenize": TOKENIZE | {"start": True, "end": True}}
    spec = mask_spec(write_rows(mill, [{"text": text} for text in texts]), tokenize, whole_words=True, rate=0.3)
    outcome = convert(
        mill, spec | {"vocabularies": {"words": {"tokenizer": {"wordpiece": "vocab.txt"}, "lowercase": True}}}
    )
    sizes = Counter()
    for record in outcome.records:
        ids, chosen = restored(record), set(chosen_of(record))
        starts = [at for at, index in enumerate(ids) if index != 7][1:]
        words = [set(range(start, end)) for start, end in pairwise(starts)]
        assert chosen == set().union(*(word for word in words if word & chosen))
        room = round(0.3 * len(ids)) - len(chosen)
        assert room >= 0 and all(len(word) > room for word in words if not word & chosen)
        sizes.update(len(word) for word in words if word & chosen)
    assert sizes.keys() == {1, 2, 5}


def test_rows_that_hold_no_ids_of_the_vocabulary_are_rejected(mill):
    rows = [{"ids": ids} for ids in ([5], None, [5, None], [1000], [-1], [])]
    outcome = convert(mill, mask_spec(write_rows(mill, rows)))
    assert [restored(record) for record in outcome.records] == [[5], []]
    assert outcome.reasons == [(2, "missing_value"), (3, "missing_value"), (4, "out_of_range"), (5, "out_of_range")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocabulary": "word"}, "unknown vocabulary 'word'"),
        ({"vocabulary": "other"}, "'ids' holds ids of the vocabulary words"),
        ({"vocabulary": "other", "from": "given"}, "`mask` needs the token '<mask>'"),
        ({"from": "text"}, "not lists"),
        ({"from": "m_ids"}, "this prefix would replace 'm_ids'"),
        ({"rate": 0}, "rate"),
    ],
)
def test_a_wrong_spec_is_refused(mill, options, message):
    spec = mask_spec(write_rows(mill, [{"text": "w5", "given": [0]}]), {"tokenize": TOKENIZE}, **options)
    spec["vocabularies"]["other"] = {"tokens": ["a"]}
    with pytest.raises(SpecError, match=message):
        convert(mill, spec)


def test_a_pad_token_in_the_text_is_no_padding(mill):
    tokenize = TOKENIZE | {"max_length": 30, "pad": True}
    spec = mask_spec(write_rows(mill, [{"text": "a " * 10 + "[PAD] " * 10}]), {"tokenize": tokenize}, rate=0.25)
    vocabulary = letter_pieces(mill) | {"special_in_text": "special"}
    [record] = convert(mill, spec | {"vocabularies": {"words": vocabulary}}).records
    assert (restored(record)[10:], len(chosen_of(record))) == ([0] * 20, 5)


@pytest.mark.parametrize("column", ["m_positions", "m_ids", "m_weights"])
def test_the_added_columns_are_padded_and_cannot_be_packed(mill, column):
    spec = mask_spec(write_rows(mill, [{"ids": [5, 6]}]))
    spec["steps"].append({"pack": {"columns": [column], "length": 40, "how": "whole"}})
    with pytest.raises(SpecError, match=f"'{column}' is already padded"):
        convert(mill, spec | {"features": {column: FEATURES[column]}})


PACK = {"pack": {"columns": "ids", "length": 200, "how": "whole"}}


@pytest.mark.parametrize(
    ("cut", "after", "rate", "most"),
    [(512, [], 0.15, 77), (100, [], 0.07, 7), (None, [PACK], 0.15, 30), (50, [PACK], 0.15, 30)],
)
def test_most_follows_from_the_length(mill, cut, after, rate, most):
    source = write_rows(mill, [{"text": "w7 " * 600}] * 4)
    built = mill.build(mask_spec(source, {"tokenize": TOKENIZE | {"max_length": cut}}, *after, rate=rate, most=None))
    assert {tuple(weights) for weights in built.column("m_weights")} == {(1,) * most}


@pytest.mark.parametrize(
    "steps",
    [
        [{"tokenize": TOKENIZE}],
        [{"tokenize": TOKENIZE | {"max_length": 4}}, {"derive": {"ids": "ids || ids"}}],
        [{"tokenize": TOKENIZE}, PACK, {"derive": {"ids": "ids || ids"}}],
    ],
)
def test_an_unknown_length_needs_most(mill, steps):
    with pytest.raises(SpecError, match="add `most: N`"):
        convert(mill, mask_spec(write_rows(mill, [{"text": "w7 w8"}]), *steps, most=None))


def test_padding_that_is_no_id_is_not_masked(mill):
    spec = mask_spec(write_rows(mill, [{"text": "w7 w8"}]), {"tokenize": TOKENIZE}, PACK, rate=1)
    spec["features"]["ids"] = LISTS | {"fill": -1}
    [record] = convert(mill, spec).records
    assert (chosen_of(record), restored(record)) == ([0, 1], [7, 8] + [-1] * 198)
