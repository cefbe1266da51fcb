"""Loaders never pad ids with a real label or token."""

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.loaders.tf_source import parser_source
from recordmill.pipeline.export import export_splits
from recordmill.schemas import InputError, SpecError
from support.builds import Mill
from support.loader_data import plain

ROWS = (
    '{"tag": ["B", "O", "B"], "pair": ["B", "O"], "text": "a b", "one": "B", "nul": "a\\u0000"}\n'
    '{"tag": ["O"], "pair": ["O", "O"], "text": "b", "nul": "a"}\n'
)
IDS = {"type": "int64", "shape": [-1]}
SPEC = {
    "source": {"format": "jsonl", "path": "a.jsonl"},
    "vocabularies": {"tags": {}, "words": {"tokenizer": "whitespace", "tokens": ["a", "b", "<unk>"]}},
    "steps": [
        {"lookup": {"from": "tag", "to": "tags", "vocabulary": "tags"}},
        {"lookup": {"from": "pair", "to": "pair", "vocabulary": "tags"}},
        {"lookup": {"from": "one", "to": "one", "vocabulary": "tags"}},
        {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}},
    ],
    "features": {
        "tags": IDS,
        "pair": IDS,
        "ids": IDS,
        "small": {"from": "tags", "raw": "uint8", "shape": [-1]},
        "one": {"raw": "uint8", "optional": True},
        "nul": "string",
    },
    "feature_lists": {"steps": {"from": "tags", "type": "int64"}},
    "output": {"index": True},
}
PADDED = [[0, 1, 0], [1, -100, -100]]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("padding"))
    mill.write("a.jsonl", ROWS)
    return open_dataset(mill.build(SPEC).dataset)


@pytest.fixture(params=["numpy_batches", "tf_dataset", "random_access"])
def first_batch(request, dataset):
    def read(**options):
        if request.param != "random_access":
            return plain(next(iter(getattr(dataset, request.param)("train", 2, **options))))
        source = dataset.random_access(**options)
        return plain(source.collate(list(source)))

    return read


@pytest.mark.parametrize("name", ["tags", "steps"])
def test_a_label_is_padded_with_minus_100_and_any_other_feature_needs_a_fill(first_batch, name):
    assert first_batch(features="pair", label=name) == [{"pair": [[0, 1], [1, 1]]}, PADDED]
    assert first_batch(features=name, fill={name: 7}) == {name: [[0, 1, 0], [1, 7, 7]]}
    with pytest.raises(SpecError, match=f"tags has no pad token.*`fill={{'{name}': -100}}`"):
        first_batch(features=name, label="pair")


def test_tokens_and_unsigned_labels_need_a_fill(first_batch):
    with pytest.raises(SpecError, match=r"`fill=\{'ids': ID}`"):
        first_batch(features="ids")
    with pytest.raises(SpecError, match=r"`fill=\{'small': ID}`"):
        first_batch(features="pair", label="small")
    with pytest.raises(SpecError, match="an integer that uint8 holds"):
        first_batch(features="small", fill={"small": -100})
    assert first_batch(features="one") == {"one": [0, 255]}


def test_what_is_not_padded_needs_no_fill(dataset):
    for loader in (dataset.numpy_batches, dataset.tf_dataset):
        assert [plain(batch["tags"]) for batch in loader("train", 1)] == [[[0, 1, 0]], [[1]]]
        assert [plain(batch["tags"]) for batch in loader("train", 2, lists="ragged")] == [[[0, 1, 0], [1]]]
    assert [plain(record["tags"]) for record in dataset.tf_dataset()] == [[0, 1, 0], [1]]


def test_the_rows_that_fill_a_final_batch_are_ignored_too(dataset):
    [(_, label)] = dataset.tf_dataset("train", 3, features="pair", label="tags", pad_final_batch=True)
    assert plain(label) == [*PADDED, [-100] * 3]


def test_the_printed_parser(dataset):
    import tensorflow as tf

    printed = {}
    exec(parser_source(dataset.manifest), printed)
    [whole] = tf.data.TFRecordDataset(dataset.files()).map(printed["parse"]).ragged_batch(2)
    batch, pad = {"tags": whole["tags"]}, printed["pad"]
    assert plain(pad(batch, label="tags")) == plain(pad(batch, fill={"tags": -100})) == {"tags": PADDED}
    with pytest.raises(ValueError, match=r"pass fill=\{'tags': VALUE}"):
        pad(batch)


def test_an_npz_file_holds_no_real_id_as_padding_and_loses_no_text(dataset, tmp_path):
    [(path, _)] = export_splits(dataset, str(tmp_path), "npz", None, ["tags", "small"])
    assert (np.load(path)["tags"].tolist(), np.load(path)["small"].tolist()) == (PADDED, [[0, 1, 0], [1, 255, 255]])
    with pytest.raises(InputError, match=r"'nul' ends with NUL.*--format parquet"):
        list(export_splits(dataset, str(tmp_path / "other"), "npz", None, ["nul"]))
    assert not list(tmp_path.glob("other/*"))


def test_ids_stay_ids_through_sql_that_only_moves_them(mill):
    kept = [
        "tags[:2]",
        "list_reverse(tags[:-2]) || [tags[-1]]",
        "tags.list_sort()",
        "list_filter(tags, lambda x: x >= 0)",
        "flatten([tags, pair])",
        "list_append(tags, token_id('tags', 'O'))",
        "CASE WHEN len(ids) > 1 THEN coalesce(tags, NULL) ELSE [] END",
    ]
    lost = ["[x + 5 FOR x IN tags]", "tags || ids", "tags || [9]", "[len(tags)]"]
    columns = {f"c{index}": text for index, text in enumerate(kept + lost)}
    mill.write("a.jsonl", ROWS)
    steps, features = [*SPEC["steps"], {"derive": columns}], dict.fromkeys(columns, IDS)
    dataset = open_dataset(mill.build(SPEC | {"steps": steps, "features": features, "feature_lists": None}).dataset)
    assert [info.vocabulary for info in dataset.manifest.features.values()] == ["tags"] * len(kept) + [None] * len(lost)
    assert next(dataset.numpy_batches(features="c8", label="c0"))[1].tolist() == [[0, 1], [1, -100]]
    with pytest.raises(SpecError, match="fill"):
        dataset.numpy_batches(features="c0")


def test_sliced_labels_are_not_packed_with_a_real_one(mill):
    mill.write("a.jsonl", ROWS)
    pack = {"columns": ["tags"], "length": 4, "how": "whole", "segment_ids": "segments"}
    steps = [SPEC["steps"][0], {"derive": {"tags": "tags[:2]"}}, {"pack": pack}]
    spec = {"source": SPEC["source"], "vocabularies": {"tags": {}}, "steps": steps, "features": {"tags": IDS}}
    assert mill.build(spec).column("tags") == [[0, 1, 1, -100]]


def test_single_ids_that_sql_joins_as_text_are_no_ids(mill):
    mill.write("a.jsonl", ROWS)
    columns = {"text": "tags[1] || tags[-1]", "number": "tags[1] || tags[-1]", "listed": "[tags[1] || tags[-1]]"}
    steps, features = [SPEC["steps"][0], {"derive": columns}], {"text": "string", "number": "int64", "listed": IDS}
    built = mill.build({"source": SPEC["source"], "vocabularies": {"tags": {}}, "steps": steps, "features": features})
    assert [info.vocabulary for info in open_dataset(built.dataset).manifest.features.values()] == [None] * 3
