"""Reading with PyTorch. `.ci/lowest` runs these tests where there is no TensorFlow."""

import pickle

import pytest

from support.loader_data import ROWS, build_everything, expected_batches, expected_records, plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build_everything(tmp_path_factory.mktemp("everything"), sequence=True, index=True)


def ids_of(batches):
    return [index for batch in batches for index in plain(batch["id"])]


@pytest.fixture
def loader():
    return pytest.importorskip("torch.utils.data").DataLoader


@pytest.mark.parametrize("workers", [0, 2, 5])
def test_workers_share_the_batches(dataset, loader, workers):
    batches = loader(dataset.torch_dataset("train", 4), batch_size=None, num_workers=workers)
    found = sorted(batches, key=lambda batch: batch["id"][0])
    assert len(batches) == len(found) == 6
    assert str(found[0]["tokens"].dtype) == "torch.int64"
    assert plain(found) == expected_batches(dataset, 4, pad=True)


def test_records_suit_the_default_collation(dataset, loader):
    assert plain(list(dataset.torch_dataset())) == expected_records(dataset, pad=False)
    records = dataset.torch_dataset(features=["grid", "word"], label="id", shard=(1, 2))
    batches = list(loader(records, batch_size=3, num_workers=2))
    assert sorted(index for _, label in batches for index in label.tolist()) == list(range(11, ROWS))
    assert batches[0][0]["grid"].shape == (3, 2, 3)


def test_each_epoch_has_its_own_order(dataset, loader):
    shuffled, orders = dataset.torch_dataset("train", 4, features="id", shuffle=True), []
    batches = loader(shuffled, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in (0, 1, 0):
        shuffled.set_epoch(epoch)
        orders.append(ids_of(batches))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(ROWS))
    assert ids_of(pickle.loads(pickle.dumps(shuffled))) == ids_of(shuffled)
