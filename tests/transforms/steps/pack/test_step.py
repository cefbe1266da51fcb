"""The `pack` step, against plain Python."""

import random
from collections import Counter
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.rows import batch as batches
from recordmill.transforms.steps.pack import step as pack_step
from recordmill.transforms.steps.pack.best_fit import best_fit
from support.direct import convert
from support.packing import LISTS, best_fit_loads, chunks, numbered, pack_spec, segments_of, write_rows

WORDS = {"words": {"tokenizer": "whitespace"}}
TOKENIZE = {"from": "text", "to": "ids", "vocabulary": "words"}


def tokens_of(outcome, split="train"):
    [stage] = [stage for stage in outcome.stages.values() if stage.tokens]
    return stage.tokens[split].model_dump()


def test_concatenate_cuts_one_stream_and_drops_its_end(mill):
    source = write_rows(mill, numbered([3, 0, 6, 1, 1]))
    outcome = convert(mill, pack_spec(source, length=4, how="concatenate"))
    assert outcome.records == [
        {"ids": [1000, 1001, 1002, 3000], "segments": [1, 1, 1, 2], "positions": [0, 1, 2, 0]},
        {"ids": [3001, 3002, 3003, 3004], "segments": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
    ]
    stage = outcome.stages["steps[0] pack"]
    assert (stage.rows_in, stage.added, stage.merged, stage.filtered, stage.rows_out) == (5, 1, 1, 3, 2)
    assert tokens_of(outcome) == {"tokens_in": 11, "packed": 8, "padding": 0, "truncated": 0, "remainder": 3}
    assert outcome.statistics["train"]["source_rows"] == 2


@pytest.mark.parametrize("seed", range(60))
def test_unpacking_finds_every_row_once_in_its_own_split(mill, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(pack_step, "WINDOW_ITEMS", rng.choice([1, 200, 1 << 21]))
    monkeypatch.setattr(pack_step, "WINDOW_SEQUENCES", rng.choice([1, 4]))
    monkeypatch.setattr(batches, "BATCH_BYTES", rng.choice([500, 1 << 24]))
    length, shuffle = rng.choice([1, 2, 7, 16, 33]), rng.random() < 0.5
    option, choice = rng.choice(
        [("remainder", "drop"), ("remainder", "pad"), *(("too_long", each) for each in ("cut", "truncate", "reject"))]
    )
    rows = numbered(
        rng.choice([0, 1, length, length + 1, rng.randrange(3 * length), rng.randrange(length)]) for _ in range(150)
    )
    for row in rows:
        row |= {"part": rng.choice("aaab"), "negated": [-item for item in row["ids"]]}
    spec = pack_spec(
        write_rows(mill, rows),
        features=("ids", "negated", "segments", "positions"),
        columns=["ids", "negated"],
        length=length,
        how="whole" if option == "too_long" else "concatenate",
        fill={"negated": -100},
        shuffle=shuffle,
        **{option: choice},
    )
    outcome = convert(
        mill, spec | {"splits": {"column": "part", "names": ["a", "b"]}, "checks": {"max_rejected": "100%"}}
    )
    for split, records in outcome.splits.items():
        given = [row["ids"] for row in rows if row["part"] == split and row["ids"]]
        segments = [segment for record in records for segment in segments_of(record)]
        stream, whole_stream = list(chain(*segments)), list(chain(*given))
        for record in records:
            assert len(record["ids"]) == length
            assert record["negated"] == [-item if item else -100 for item in record["ids"]]
            assert [bool(item) for item in record["ids"]] == [bool(number) for number in record["segments"]]
        if option == "too_long":
            kept = [chunks(ids, length) for ids in given if choice != "reject" or len(ids) <= length]
            assert sorted(segments) == sorted(chain(*(each[:1] if choice == "truncate" else each for each in kept)))
        else:
            order = dict.fromkeys(item // 1000 for item in stream + whole_stream)
            expected = list(chain(*(rows[row - 1]["ids"] for row in order))) if shuffle else whole_stream
            assert stream == expected[: None if choice == "pad" else len(expected) // length * length]
            assert all(len({item // 1000 for item in segment}) == 1 for segment in segments)
            assert shuffle == (stream != sorted(stream))
        tokens = tokens_of(outcome, split)
        assert (tokens["packed"], tokens["padding"]) == (len(stream), length * len(records) - len(stream))
        assert outcome.statistics[split]["source_rows"] == len({item // 1000 for item in stream})
    too_long = [(row["row"], "wrong_shape") for row in rows if len(row["ids"]) > length]
    assert outcome.reasons == (too_long if choice == "reject" else [])


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 100])
def test_best_fit_fills_sequences_as_the_textbook_does(length):
    rng = np.random.default_rng(length)
    for count in (0, 1, 5, 300):
        sizes = rng.integers(1, length + 1, count)
        sequences = best_fit(sizes, length)
        assert sorted(np.bincount(sequences, sizes)) == best_fit_loads(sizes.tolist(), length)
        assert list(dict.fromkeys(sequences.tolist())) == sorted(set(sequences.tolist()))


def test_whole_keeps_source_order_within_and_between_sequences(mill):
    outcome = convert(mill, pack_spec(write_rows(mill, numbered([1, 2, 5, 4, 3])), length=6, how="whole"))
    assert [[ids[0] // 1000 for ids in segments_of(record)] for record in outcome.records] == [[1, 3], [2, 4], [5]]


def test_the_seed_decides_the_shuffle(mill):
    spec = pack_spec(write_rows(mill, numbered([2] * 40)), length=8, how="concatenate", shuffle=True)
    first, again, other = (convert(mill, spec | {"seed": seed}).column("ids") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"dedupe": "kind"}, [1, 2, 5]),
        ({"filter": "kind = 'b'"}, [5]),
        ({"explode": "copies"}, [1, 2, 1, 2, 3, 4, 5, 5, 5]),
        ({"resample": {"by": "kind", "shares": "equal", "total": 4}}, [1, 2, 3, 4, 5, 5]),
    ],
)
def test_pack_follows_other_steps(mill, step, expected):
    rows = [("a", [1, 2], 2), ("a", [3, 4], 1), ("b", [5], 3)]
    source = write_rows(mill, [{"kind": kind, "ids": ids, "copies": [0] * copies} for kind, ids, copies in rows])
    outcome = convert(mill, pack_spec(source, step, length=10, how="concatenate", remainder="pad"))
    assert outcome.column("ids") == [expected + [0] * (10 - len(expected))]
    assert outcome.statistics["train"]["source_rows"] == len({1: 0, 3: 1, 5: 2}.keys() & set(expected))


def test_groups_can_be_packed_and_packed_rows_grouped_and_packed_again(mill):
    source = write_rows(mill, [{"user": index % 3, "ids": index} for index in range(1, 10)])
    again = [
        {"derive": {"odd": "ids[1] % 2"}},
        {"group": {"by": "odd"}},
        {"derive": {"ids": "flatten(ids)"}},
        {"pack": {"columns": "ids", "length": 4, "how": "concatenate"}},
        {"require": "ids[1] != 5"},
    ]
    spec = pack_spec(source, {"group": {"by": "user"}}, after=again, features=["ids"], length=2, how="concatenate")
    outcome = convert(mill, spec)
    assert outcome.column("ids") == [[1, 4, 7, 2]]
    assert outcome.reasons == [(1, "requirement_failed")]


def test_the_default_split_key_is_the_row_and_a_named_key_may_be_dropped(mill):
    rows = [{"user": index % 20, "ids": [index % 20 + 1] * 3, "n": index} for index in range(200)]
    spec, fractions = pack_spec(write_rows(mill, rows), length=6, how="whole"), {"train": 0.5, "test": 0.5}
    for splits in ({}, {"key": "user"}, {"key": "ids"}, {"stratify": "user"}):
        packed = convert(mill, spec | {"splits": {"fractions": fractions, **splits}})
        plain = convert(
            mill, {**spec, "steps": [], "features": {"ids": LISTS}, "splits": {"fractions": fractions, **splits}}
        )
        for split, records in packed.splits.items():
            assert sorted(chain(*map(segments_of, records))) == sorted(row["ids"] for row in plain.splits[split])
        assert not packed.warnings


def test_ids_are_padded_with_their_pad_id_and_their_texts_are_described(mill):
    source = write_rows(mill, [{"text": "a b c d e"}, {"text": "b"}])
    spec = pack_spec(source, {"tokenize": TOKENIZE | {"end": True}}, length=5, how="whole")
    outcome = convert(
        mill, spec | {"vocabularies": {"words": {"tokenizer": "whitespace", "reserved": ["<unk>", "</s>", "<pad>"]}}}
    )
    words = [" ".join(outcome.tokens("words")[index] for index in ids) for ids in outcome.column("ids")]
    assert words == ["a b c d e", "</s> b </s> <pad> <pad>"]
    assert outcome.statistics["train"]["tokenized"]["ids"]["total"] == 6
    assert outcome.plan.features["ids"].vocabulary == "words"
    assert not outcome.warnings


def test_words_can_be_packed_before_they_are_counted(mill):
    source = write_rows(mill, [{"ids": ["a", "b"]}, {"ids": ["b", "c", "z"]}])
    lookup = {"lookup": {"from": "ids", "to": "ids", "vocabulary": "words"}}
    outcome = convert(
        mill, pack_spec(source, after=[lookup], length=4, how="concatenate") | {"vocabularies": {"words": {}}}
    )
    assert [outcome.tokens("words")[index] for index in outcome.column("ids")[0]] == ["a", "b", "b", "c"]
    assert "z" not in outcome.tokens("words")


def test_every_kind_of_value_survives(mill):
    rows = [
        {"ids": [255, 0], "floats": [0.5, 1.5], "words": ["é", ""], "flags": [True, False]},
        {"ids": [2**62, -1, 65536], "floats": [2.5, 3, 4], "words": ["b", "c", "d"], "flags": [False, True, True]},
    ]
    spec = pack_spec(write_rows(mill, rows), columns=list(rows[0]), length=6, how="whole", fill={"floats": -0.5})
    spec["features"] = {
        "ids": LISTS,
        "flags": LISTS,
        "floats": LISTS | {"type": "float32"},
        "words": LISTS | {"type": "string"},
    }
    assert convert(mill, spec).records == [
        {
            "ids": [255, 0, 2**62, -1, 65536, 0],
            "floats": [0.5, 1.5, 2.5, 3, 4, -0.5],
            "words": ["é".encode(), b"", b"b", b"c", b"d", b""],
            "flags": [1, 0, 0, 1, 1, 0],
        }
    ]


def test_lists_in_text_cells_take_their_features_type(mill):
    mill.write("rows.csv", "ids\n1 2\n3 x\n4\n")
    spec = pack_spec({"format": "csv", "path": "rows.csv", "lists": {"ids": " "}}, length=4, how="whole")
    outcome = convert(mill, spec)
    assert (outcome.column("ids"), outcome.reasons) == ([[1, 2, 4, 0]], [(3, "bad_number")])


def test_invalid_rows_are_rejected_alone_and_a_sequence_at_its_first_row(mill):
    pairs = [([1], [1]), (None, [2]), ([3, None], [3, 3]), ([4], [4, 4]), ([5], [5]), ([6], [6]), ([7], [7])]
    source = write_rows(mill, [{"ids": ids, "other": other} for ids, other in pairs])
    spec = pack_spec(source, after=[{"require": "ids[1] < 6"}], columns=["ids", "other"], length=2, how="concatenate")
    outcome = convert(mill, spec)
    assert outcome.column("ids") == [[1, 5]]
    assert outcome.reasons == [
        (2, "missing_value"),
        (3, "missing_value"),
        (4, "wrong_shape"),
        (6, "requirement_failed"),
    ]
    assert outcome.rejects[2]["message"].endswith("ids has 1, other has 2")
    assert outcome.rejects[3]["row"]["ids"] == [6, 7]


def test_padding_is_never_a_real_token(mill):
    source = write_rows(mill, [{"text": "a b", "labels": [1, 2]}])
    options = {"columns": ["ids", "labels"], "length": 3, "how": "whole", "segment_ids": None}
    spec = pack_spec(source, {"tokenize": TOKENIZE}, features=["ids"], **options)
    spec["vocabularies"] = {"words": {"tokenizer": "whitespace", "tokens": ["a", "b"]}}
    spec["features"]["labels"] = LISTS | {"fill": -100}
    with pytest.raises(SpecError, match=r"a real token; add `fill: \{ids: ID\}`, or `segment_ids"):
        mill.build(spec)
    spec["features"]["ids"] = LISTS | {"fill": -1}
    assert mill.build(spec).records() == [{"ids": [0, 1, -1], "labels": [1, 2, -100]}]
    spec["steps"][1]["pack"]["fill"] = {"ids": 1, "labels": -7}
    assert convert(mill, spec).records == [{"ids": [0, 1, 1], "labels": [1, 2, -7]}]
    spec["features"]["ids"] = LISTS
    spec["steps"][1]["pack"] |= {"fill": {}, "segment_ids": "segments"}
    assert convert(mill, spec).records == [{"ids": [0, 1, 0], "labels": [1, 2, -100]}]


def test_padding_is_never_a_real_label(mill):
    lookup = {"lookup": {"from": "ids", "to": "ids", "vocabulary": "tags"}}
    spec = pack_spec(write_rows(mill, [{"ids": ["O", "B"]}]), lookup, features=["ids"], length=3, how="whole")
    spec["vocabularies"] = {"tags": {}}
    assert convert(mill, spec).column("ids") == [[1, 0, -100]]
    spec["steps"][1]["pack"]["segment_ids"] = None
    with pytest.raises(SpecError, match=r"a real label; add `fill: \{ids: -100\}`"):
        convert(mill, spec)


PADDED = {"tokenize": TOKENIZE | {"max_length": 4, "pad": True}}


@pytest.mark.parametrize(
    ("before", "options", "others", "message"),
    [
        ([PADDED], {}, {}, "'ids' is already padded"),
        ([PADDED, {"derive": {"copy": "ids"}}], {"columns": ["copy"]}, {}, "'copy' is already padded"),
        ([{"pack": {"columns": "ids", "length": 2, "how": "whole"}}], {}, {}, "'ids' is already padded"),
        ([], {"columns": ["text"]}, {"features": {"text": "string"}}, "'text' holds string, not lists"),
        ([{"derive": {"ids": "[ids]"}}], {}, {}, "hold more than single values"),
        ([], {}, {"features": {"text": "string"}}, "unknown column 'text'"),
        ([], {"remainder": "pad"}, {}, "`remainder` goes with `how: concatenate`"),
        ([], {"how": "concatenate", "too_long": "cut"}, {}, "`too_long` goes with `how: whole`"),
        ([], {"fill": {"id": 1}}, {}, "unknown packed column 'id'"),
        ([], {"fill": {"ids": 0.5}}, {}, "cannot be padded with 0.5"),
        ([], {"fill": {"ids": 2**70}}, {}, "cannot be padded with"),
        ([], {"positions": "ids"}, {}, "already gives a column 'ids'"),
        ([], {"length": 10**9}, {}, "1048576"),
        ([], {}, {"output": {"shards": "per_file"}}, "`shards: per_file` cannot go with `pack`"),
        ([], {}, {"splits": {"fractions": {"a": 0.5, "b": 0.5}, "key": "segments"}}, "no splits yet"),
    ],
)
def test_a_wrong_spec_is_refused(mill, before, options, others, message):
    spec = pack_spec(write_rows(mill, [{"text": "a", "ids": [1]}]), *before, **{"length": 4, "how": "whole", **options})
    with pytest.raises(SpecError, match=message):
        convert(mill, spec | {"vocabularies": WORDS} | others)


def test_repeated_rows_are_shuffled_apart(mill):
    source = write_rows(mill, [{"ids": [row], "copies": [0] * 20} for row in range(1, 21)])
    outcome = convert(mill, pack_spec(source, {"explode": "copies"}, length=20, how="concatenate", shuffle=True))
    assert Counter(chain(*outcome.column("ids"))) == dict.fromkeys(range(1, 21), 20)
    assert min(len(set(ids)) for ids in outcome.column("ids")) > 5


def test_whole_fills_99_percent_with_documents_as_long_as_the_benchmarks(mill):
    lengths = np.clip(np.random.default_rng(0).lognormal(5.5, 0.8, 6000), 60, 4000) * 1.37
    pq.write_table(pa.table({"ids": [np.ones(int(size), np.int64) for size in lengths]}), mill.folder / "rows.parquet")
    source = {"format": "parquet", "path": "rows.parquet"}
    tokens = tokens_of(convert(mill, pack_spec(source, features=["ids"], length=2048, how="whole")))
    assert tokens["packed"] == lengths.astype(int).sum() > pack_step.WINDOW_ITEMS
    assert tokens["packed"] / (tokens["packed"] + tokens["padding"]) >= 0.99


def test_windows_of_a_text_are_packed_in_order_and_the_text_counted_once(mill):
    source = write_rows(mill, [{"text": "a b c d e"}, {"text": "f"}])
    spec = pack_spec(source, {"tokenize": TOKENIZE | {"max_length": 3, "every": 2}}, length=7, how="whole")
    outcome = convert(mill, spec | {"vocabularies": WORDS})
    [record], tokens = outcome.records, outcome.tokens("words")
    assert ["".join(tokens[index] for index in ids) for ids in segments_of(record)] == ["abc", "cde", "f"]
    statistics = outcome.statistics["train"]
    assert (statistics["source_rows"], statistics["tokenized"]["ids"]["total"]) == (2, 6)


def test_labels_of_words_are_padded_with_other(mill):
    tokenize = TOKENIZE | {"words": True, "labels": {"from": "tags", "to": "labels"}}
    source = write_rows(mill, [{"text": ["a", "b"], "tags": [0, 1]}])
    spec = pack_spec(
        source, {"tokenize": tokenize}, features=["labels"], columns=["ids", "labels"], length=3, how="whole"
    )
    outcome = convert(mill, spec | {"vocabularies": WORDS})
    assert (outcome.column("labels"), outcome.warnings) == ([[0, 1, -100]], [])


def test_a_sequence_that_is_too_large_names_its_first_row(mill):
    spec = pack_spec(write_rows(mill, numbered([0, 0, 100])), length=100, how="whole")
    with pytest.raises(InputError, match=r"rows.jsonl, line 3: this row makes a record of"):
        convert(mill, spec | {"limits": {"max_record_size": 200}})
