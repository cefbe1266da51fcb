"""`statistics.pb` and `schema.pbtxt` describe the records as TensorFlow parses them, which is what TFDV compares."""

import numpy as np
import pytest
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from support.builds import Built
from support.loader_data import FEATURE_LISTS, FEATURES, build_everything


def datasets_in(path):
    return statistics_pb2.DatasetFeatureStatisticsList.FromString(path.read_bytes()).datasets


def assert_describes(level, lists, allowed):
    lengths = [len(each) for each in lists if each is not None]
    assert (level.num_non_missing, level.num_missing) == (len(lengths), len(lists) - len(lengths))
    assert (level.min_num_values, level.max_num_values) == (min(lengths), max(lengths))
    assert level.tot_num_values == sum(lengths)
    assert allowed.min <= min(lengths) <= max(lengths) <= (allowed.max if allowed.HasField("max") else np.inf)


def test_the_counts_are_those_of_the_stored_lists(tmp_path):
    build_everything(tmp_path, sequence=True)
    built = Built(tmp_path)
    records, [dataset] = built.records(), datasets_in(built.folder / "statistics.pb")
    common = {each.path.step[-1]: getattr(each, each.WhichOneof("stats")).common_stats for each in dataset.features}
    *features, sequence = text_format.Parse((built.folder / "schema.pbtxt").read_text(), schema_pb2.Schema()).feature
    assert set(common) == {*FEATURES, *FEATURE_LISTS, sequence.name}
    for feature in features:
        size = int(np.prod([dimension.size for dimension in feature.shape.dim]))
        allowed = schema_pb2.ValueCount(min=size, max=size) if feature.HasField("shape") else feature.value_count
        assert_describes(common[feature.name], [record.get(feature.name) for record in records], allowed)
    for feature in sequence.struct_domain.feature:
        lists = [record.get(feature.name) for record in records]
        levels = lists, [step for steps in lists for step in steps or ()]
        described = common[feature.name].presence_and_valency_stats
        for arguments in zip(described, levels, feature.value_counts.value_count, strict=True):
            assert_describes(*arguments)


def test_several_splits_are_also_described_together_and_one_by_one(mill):
    random = np.random.default_rng(1)
    values = {"train": random.integers(0, 1000, 900), "test": random.integers(500, 3000, 300), "none": []}
    for split, numbers in values.items():
        mill.write(f"{split}.csv", "x\n" + "".join(f"{x}\n" for x in numbers))
    source = {"format": "csv", "path": {split: f"{split}.csv" for split in values}}
    folder = mill.build({"source": source, "features": {"x": "int64"}, "checks": {"min_records": 0}}).folder
    *splits, together = datasets_in(folder / "statistics.pb")
    assert splits == [datasets_in(folder / "statistics" / f"{split}.pb")[0] for split in values]
    every, found = np.concatenate(list(values.values())), together.features[0].num_stats
    assert (together.name, together.num_examples, found.common_stats.tot_num_values) == ("All Examples", 1200, 1200)
    assert (found.min, found.max, found.mean, found.std_dev) == pytest.approx(
        (every.min(), every.max(), every.mean(), every.std())
    )
    assert np.mean(every <= found.median) == pytest.approx(0.5, abs=0.1)
