"""A text column takes its feature's type without loss, and a glob never reads what a build wrote."""

import pytest

from recordmill.pipeline import build
from recordmill.pipeline.preview import preview
from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import InputError
from support.direct import convert
from support.specs import INTS, csv_source, jsonl_source, python_step, tokenize


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_float32_feature_does_not_round_what_steps_see(mill, kind):
    row = {"amount": 1234567.89, "ts": 1700000063}
    source = csv_source(mill, "amount,ts", [row.values()]) if kind == "csv" else jsonl_source(mill, [row])
    steps = [{"derive": {"cents": "round(AMOUNT::DOUBLE * 100)", "second": "ts::BIGINT % 60"}}]
    features = {"cents": "int64", "second": "int64", "amount": "float32", "ts": {"raw": "float32"}}
    outcome = convert(mill, {"source": source, "steps": steps, "features": features})
    assert (outcome.values("cents"), outcome.values("second"), outcome.values("amount")) == (
        [123456789],
        [23],
        [1234567.875],
    )


def test_a_float32_feature_does_not_round_what_a_function_sees(mill):
    steps = [python_step(mill, "return batch.append_column('n', batch['ts'].cast('int64'))")]
    spec = {
        "source": csv_source(mill, "ts", [[1700000063]]),
        "steps": steps,
        "features": {"n": "int64", "ts": "float32"},
    }
    assert convert(mill, spec).values("n") == [1700000063]


@pytest.mark.parametrize("their_key", ["ts", "time"])
def test_a_float32_feature_does_not_round_the_keys_of_a_join(mill, their_key):
    rows = [(1700000001, "a"), (1700000002, "b")]
    right = csv_source(mill, f"{their_key},name", rows, "right.csv")
    steps = [{"join": {"source": right, "key": {"ts": their_key}}}]
    features = {"name": "string", "ts": "float32", their_key: "float32"}
    spec = {"source": csv_source(mill, "ts", [[1700000002]]), "steps": steps, "features": features}
    assert convert(mill, spec).values("name") == ["b"]


def test_a_key_still_matches_one_that_is_declared_float32(mill):
    right = csv_source(mill, "x,name", [(0.1, "a"), (0.5, "b")], "right.csv", types={"x": "float32"})
    steps = [{"join": {"source": right, "key": "x"}}]
    spec = {
        "source": csv_source(mill, "x", [[0.1], [0.5]]),
        "steps": steps,
        "features": {"name": "string", "x": "float32"},
    }
    assert convert(mill, spec).values("name") == ["a", "b"]


def test_a_function_that_cleans_a_column_in_place_is_told_how_to_get_its_text(mill):
    steps = [python_step(mill, "return batch.set_column(0, 'price', pc.utf8_ltrim(batch['price'], '$'))")]
    spec = {"source": csv_source(mill, "price", [["$5"], ["$7"]]), "steps": steps, "features": {"price": "float32"}}
    assert "`types: {price: string}`" in convert(mill, spec).rejects[0]["message"]
    spec["source"]["types"] = {"price": "string"}
    assert convert(mill, spec).values("price") == [5, 7]


def text_spec(mill, path="**/*.txt"):
    mill.write("a.txt", "the cat sat\nthe dog ran\n")
    source, vocabularies = {"format": "lines", "path": path}, {"v": {"tokenizer": "words", "stable": False}}
    return mill.spec(
        {
            "source": source,
            "vocabularies": vocabularies,
            "steps": [tokenize("text", "ids", "v")],
            "features": {"ids": INTS},
        }
    )


@pytest.mark.parametrize("output", ["dataset", ".", "link"])
def test_a_glob_skips_the_datasets_own_files(mill, output):
    spec = text_spec(mill)
    (mill.folder / "real").mkdir()
    (mill.folder / "link").symlink_to("real")
    results = [build(spec, mill.folder / output, workers=1) for _ in range(2)]
    assert [(result.status, result.manifest.records) for result in results] == [("published", 2), ("unchanged", 2)]
    assert preview(resolve_spec(spec), 1).read == 2


def test_a_datasets_files_are_read_where_the_path_means_them(mill):
    first = build(text_spec(mill), mill.folder / "old", workers=1)
    assert build(text_spec(mill, "old/*/vocabularies/*.txt"), mill.folder / "new", workers=1).manifest.records == 7
    with pytest.raises(InputError, match="matches only files of the dataset that is being built"):
        build(mill.folder / "spec.yaml", mill.folder / "old", workers=1)
    spelled = text_spec(mill, f"old/{first.version}/vocabularies/*.txt")
    assert build(spelled, mill.folder / "old", workers=1).manifest.records == 7
    shards = {"source": {"format": "tfrecord", "path": "new/**/*.tfrecord-*"}, "features": {"ids": INTS}}
    assert len(convert(mill, shards).records) == 7


def test_files_that_are_only_named_like_a_datasets_are_read(mill):
    for name in ("notes/CURRENT", "notes/other", "20240101-120000-123456-ab12/a.txt"):
        mill.write(f"data/{name}", "text\n")
    assert (
        len(convert(mill, {"source": {"format": "lines", "path": "data/**/*"}, "features": {"text": "string"}}).records)
        == 3
    )


def test_sql_gets_a_columns_declared_type_and_lists_in_any_letter_case(mill):
    source = csv_source(mill, "tags,n", [("a|bc", "007")], lists={"tags": "|"}, types={"n": "int64"})
    steps = [{"derive": {"items": "TAGS", "size": "len(items)", "number": "N"}}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"size": "int64", "number": "string"}})
    assert (outcome.values("size"), outcome.values("number")) == ([2], ["7"])
