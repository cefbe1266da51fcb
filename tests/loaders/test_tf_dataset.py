"""Reading a dataset through tf.data."""

import io
import runpy
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from recordmill.loaders import Images, open_dataset
from recordmill.loaders.tf_source import parser_source
from recordmill.pipeline import build
from recordmill.schemas import InputError
from recordmill.schemas.errors import SpecError
from recordmill.transforms.storage import storage
from support import emulators
from support.loader_data import (
    ALL,
    HOSTILE,
    ROWS,
    build_everything,
    expected_batches,
    expected_records,
    expected_rows,
    filled,
    plain,
)

tf = pytest.importorskip("tensorflow")
s3 = emulators.s3


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return build_everything(tmp_path_factory.mktemp("examples"), sequence=False, compression="gzip")


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    return build_everything(tmp_path_factory.mktemp("sequences"), sequence=True)


@pytest.fixture(params=["examples", "sequences"])
def dataset(request):
    return request.getfixturevalue(request.param)


def ids_of(batches):
    return [plain(batch["id"]) for batch in batches]


@pytest.mark.parametrize("lists", ["padded", "ragged"])
def test_batches_hold_the_source_values(dataset, lists):
    batches = dataset.tf_dataset("train", 4, lists=lists)
    assert len(batches) == 6
    assert plain(list(batches)) == expected_batches(dataset, 4, pad=lists == "padded")
    spec = batches.element_spec
    assert (spec["grid"].shape, spec["raw_pairs"].shape) == ([None, 2, 3], [None, None, 2])
    assert [spec[name].dtype for name in ("wide", "flags", HOSTILE)] == [tf.uint64, tf.bool, tf.float32]


@pytest.mark.parametrize("lists", ["padded", "ragged"])
def test_single_records(sequences, lists):
    records = sequences.tf_dataset("train", lists=lists)
    assert len(records) == ROWS
    assert records.element_spec["pair_steps"] == tf.TensorSpec([None, 2], tf.float32)
    assert plain(list(records)) == expected_records(sequences, pad=lists == "padded")


@pytest.mark.parametrize("size", [None, 5])
def test_sparse_lists(sequences, size):
    names = ["id", "pairs", "word_steps", "rows"]
    found = [
        {name: tf.sparse.to_dense(value) if name != "id" else value for name, value in batch.items()}
        for batch in sequences.tf_dataset("train", size, features=names, lists="sparse")
    ]
    expected = expected_batches(sequences, size, pad=True) if size else expected_records(sequences, pad=True)
    assert plain(found) == [{name: batch[name] for name in names} for batch in expected]


def test_subset_label_and_fill(sequences):
    fill = {"tokens": -7, "real": 9, "raw_grid": 2}
    [(features, label)] = sequences.tf_dataset("train", 2, features=list(fill), label="id", fill=fill).take(1)
    assert set(features) == set(fill)
    assert plain([label, features["tokens"][0], features["real"][1]]) == [[0, 1], [-7] * 5, 9]
    assert plain(features["raw_grid"][1]) == [[2] * 3] * 2
    assert plain(next(iter(sequences.tf_dataset(features="blob", label=["id"])))) == [{"blob": b"\xff\0\0"}, {"id": 0}]


def test_shuffling_follows_the_seed_and_changes_each_pass(examples):
    def shuffled(seed, **options):
        return examples.tf_dataset("train", ROWS, features="id", shuffle=True, seed=seed, **options)

    first, second = ids_of(shuffled(1, repeat=2))
    assert sorted(first) == sorted(second) == list(range(ROWS)) != first != second
    assert ids_of(shuffled(1, repeat=2)) == [first, second] != ids_of(shuffled(2, repeat=2))
    epochs = shuffled(1)
    assert ids_of(epochs) != ids_of(epochs)


def test_repeat_fills_batches_across_passes(examples):
    endless = examples.tf_dataset("train", 20, features="id", repeat=True)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert ids_of(islice(endless, 3)) == (np.arange(60) % ROWS).reshape(3, 20).tolist()
    assert len(examples.tf_dataset(features="id", repeat=3)) == 3 * ROWS
    assert ids_of(islice(examples.tf_dataset(features="id", repeat=True), 22, 25)) == [22, 0, 1]


@pytest.mark.parametrize(("hosts", "size"), [(2, 11), (5, 2)])
def test_hosts_see_each_record_once_in_equally_many_full_batches(examples, hosts, size):
    shares = [
        examples.tf_dataset("train", size, features="id", shard=(index, hosts), pad_final_batch=True)
        for index in range(hosts)
    ]
    found = np.array([ids_of(share) for share in shares])
    assert found.shape == (hosts, len(shares[0]), size)
    assert found[found != -1].tolist() == list(range(ROWS))


def test_a_host_without_records(examples):
    assert ids_of(examples.tf_dataset("train", 2, features="id", shard=(0, 24), pad_final_batch=True)) == [[-1, -1]]
    assert ids_of(examples.tf_dataset(features="id", shard=(0, 24), shuffle=True, repeat=True)) == []


def test_dropping_the_remainder_gives_hosts_equally_many_batches(examples):
    shares = [examples.tf_dataset("train", 4, features="id", shard=(i, 2), drop_remainder=True) for i in range(2)]
    assert [ids_of(share) for share in shares] == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[11, 12, 13, 14], [15, 16, 17, 18]]]
    assert shares[0].element_spec["id"].shape == [4]


@pytest.mark.parametrize("lists", ["padded", "ragged", "sparse"])
def test_the_final_batch_is_padded_in_every_feature(sequences, lists):
    """This host has 11 records and the other 12, so its second batch is all padding."""
    names = None if lists == "padded" else ["id", "real", "word", "flags", "pairs", "boxes"]
    first, last = sequences.tf_dataset("train", 11, features=names, shard=(0, 2), lists=lists, pad_final_batch=True)
    assert plain(first["id"]) == list(range(11))
    assert all(value.shape[0] == 11 for value in last.values())
    assert plain([last[name][10] for name in ("id", "real", "word", "flags")]) == [-1, -1, b"", [False, False]]


def test_padding_rows_of_lists(sequences):
    *_, last = sequences.tf_dataset("train", 5, features=["tokens", "rows"], pad_final_batch=True)
    assert plain(last["tokens"][:3]) == expected_batches(sequences, 5, pad=True)[-1]["tokens"]
    assert (last["tokens"].numpy()[3:] == -1).all()
    assert (last["rows"].numpy()[3:] == -1).all()


@pytest.mark.parametrize("name", ["tokens", "frames"])
def test_bucketing_groups_lengths_and_loses_nothing(sequences, name):
    batches = ids_of(sequences.tf_dataset("train", 3, features="id", bucket_by=name, bucket_boundaries=[2, 5]))
    lengths = [len(row[name]) for row in expected_rows(sequences)]
    assert sorted(index for batch in batches for index in batch) == list(range(ROWS))
    assert all(len({(lengths[index] >= 2, lengths[index] >= 5) for index in batch}) == 1 for batch in batches)
    assert sum(len(batch) < 3 for batch in batches) <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_final_batch": True}, "need a `batch_size`"),
        ({"batch_size": 2, "pad_final_batch": True, "repeat": True}, "no final batch"),
        ({"batch_size": 2, "bucket_by": "grid"}, "fixed shape"),
        ({"batch_size": 2, "bucket_boundaries": [3]}, "needs `bucket_by`"),
        ({"repeat": 0}, "positive integer"),
        ({"lists": "dense"}, "choose from 'padded'"),
        ({"images": Images()}, r"Images\(features=...\)"),
        ({"images": Images(features="wide")}, "does not hold the bytes of image files"),
        ({"batch_size": 2, "images": Images(features="blob")}, "of one size"),
    ],
)
def test_wrong_options(examples, options, message):
    with pytest.raises(SpecError, match=message):
        examples.tf_dataset(**options)


def test_a_shard_cut_between_records_is_an_error(sequences, tmp_path):
    copy = open_dataset(shutil.copytree(sequences.path, tmp_path / "a [copy]*"))
    open(copy.files()[1], "wb").close()
    with pytest.raises(InputError, match="is not the shard that the manifest describes"):
        list(copy.tf_dataset("train", 4, features="id"))


def test_a_store_that_tensorflow_cannot_open(examples, s3):
    for path in Path(examples.path).parent.rglob("*"):
        if path.is_file():
            storage.write_bytes(f"{s3}/{path.relative_to(Path(examples.path).parent)}", path.read_bytes())
    remote = open_dataset(s3)
    assert plain(list(remote.tf_dataset("train", 4))) == expected_batches(examples, 4, pad=True)
    assert plain(list(remote.numpy_batches("train", 4))) == expected_batches(examples, 4, pad=True)
    shuffled = ids_of(remote.tf_dataset(features="id", shard=(1, 2), shuffle=True, repeat=2))
    assert sorted(shuffled) == sorted([*range(11, ROWS)] * 2)


def stored_records(dataset):
    return tf.data.TFRecordDataset(dataset.files(), "GZIP" if dataset.manifest.compression == "gzip" else "")


def test_feature_spec_suits_tensorflows_parsers(examples, sequences):
    def unpacked(record):
        return {name: record[name] for name in record if not {"raw", "quantize"} & set(ALL[name])}

    parsed = stored_records(examples).batch(4).map(lambda batch: tf.io.parse_example(batch, examples.feature_spec()))
    assert plain([*map(unpacked, parsed)]) == [*map(unpacked, expected_batches(examples, 4, pad=False))]
    spec = sequences.feature_spec()
    pairs = stored_records(sequences).map(lambda one: tf.io.parse_single_sequence_example(one, *spec))
    assert plain([unpacked(a | b) for a, b in pairs]) == [*map(unpacked, expected_records(sequences, pad=False))]


def test_the_printed_parser_stands_alone(dataset, tmp_path):
    source = parser_source(dataset.manifest)
    assert source.isascii()
    assert [line for line in source.splitlines() if "import " in line] == ["import tensorflow as tf"]
    (tmp_path / "parser.py").write_text(source)
    parse = runpy.run_path(str(tmp_path / "parser.py"))["parse"]
    expected = [
        {name: filled(name, value) for name, value in row.items()}
        | {"raw_grid": [row["raw_grid"]] if row["raw_grid"] else []}
        for row in expected_rows(dataset)
    ]
    assert plain(list(stored_records(dataset).map(parse))) == plain(expected)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Red on the left and blue on the right, in several sizes. The second record has no image."""
    image, folder, rows = pytest.importorskip("PIL.Image"), tmp_path_factory.mktemp("pictures"), []
    for index in range(12):
        pixels = np.zeros((16 + index, 32, 3), np.uint8)
        pixels[:, :16, 0] = pixels[:, 16:, 2] = 255
        image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
        rows.append({"id": index, "image": file.getvalue(), "frames": [file.getvalue()] * (index % 3)})
    rows[1]["image"] = None
    spec = {
        "name": "pictures",
        "source": pa.Table.from_pylist(rows),
        "features": {"id": "int64", "image": {"type": "bytes", "optional": True}},
        "feature_lists": {"frames": "bytes"},
    }
    build(spec, folder, workers=1)
    return open_dataset(folder)


class TestImages:
    def test_decoding_alone_keeps_size_and_values(self, pictures):
        records = zip(
            pictures.tf_dataset(), pictures.tf_dataset(images=Images(features=["image", "frames"])), strict=True
        )
        for index, (stored, decoded) in enumerate(records):
            if index != 1:
                pixels = tf.io.decode_image(stored["image"], channels=3).numpy()
                assert np.array_equal(decoded["image"], pixels)
                assert plain(decoded["frames"]) == [pixels.tolist()] * (index % 3)

    def test_resized_scaled_and_channels_first(self, pictures):
        images = Images(size=(4, 8), scale=True, channels_first=True, features=["image", "frames"])
        batches = pictures.tf_dataset("train", 16, images=images, pad_final_batch=True)
        assert batches.element_spec["image"] == tf.TensorSpec([16, 3, 4, 8], tf.float32)
        [batch] = batches.as_numpy_iterator()
        np.testing.assert_allclose(batch["image"][0, :, 0][:, [0, 7]], [[1, 0], [0, 0], [0, 1]], atol=0.02)
        assert (batch["image"][1] == 0).all()
        assert (batch["image"][12:] == -1).all()
        assert batch["frames"].shape == (16, 2, 3, 4, 8)

    def test_flips_follow_the_seed_and_agree_within_a_record(self, pictures):
        def flipped(seed):
            images = Images(size=(2, 4), flip=True, features=["image", "frames"])
            [batch] = pictures.tf_dataset("train", 48, repeat=4, seed=seed, images=images).as_numpy_iterator()
            both = batch["id"] % 3 == 2
            assert np.array_equal(batch["frames"][both, 1], batch["image"][both])
            return (batch["image"][batch["id"] != 1, 0, 0, 2] > 128).tolist()

        flips = flipped(1)
        assert 10 < sum(flips) < 34
        assert flips[:11] != flips[11:22]
        assert flipped(1) == flips != flipped(2)
