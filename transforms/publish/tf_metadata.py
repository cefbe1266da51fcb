"""The schema and statistics as tensorflow-metadata protos, for TFX and TensorFlow Data Validation (TFDV).

Both describe the records as stored, which is how those tools see them: a packed array is one byte string.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.statistics import Distribution, FeatureStatistics, Statistics
from recordmill.transforms.records.raw_numbers import stored_dtype
from recordmill.transforms.stats.pooling import pool_statistics

SEQUENCE = "##SEQUENCE##"
"""The struct feature under which TFX expects a SequenceExample's feature lists."""
ALL_SPLITS = "All Examples"
"""TFDV validates a file with several datasets only if one has this name."""
_Names = statistics_pb2.FeatureNameStatistics
_SCHEMA_TYPES = {"int64": schema_pb2.INT, "float32": schema_pb2.FLOAT}
_STATISTICS_TYPES = {"int64": _Names.INT, "float32": _Names.FLOAT, "string": _Names.STRING, "bytes": _Names.BYTES}


class _Level(NamedTuple):
    """One nesting level of a feature: how many lists are present and missing, and their lengths."""

    present: int
    missing: int
    shortest: int
    longest: int
    total: int

    @classmethod
    def of_length(cls, length: int, present: int, missing: int = 0) -> "_Level":
        return cls(present, missing, length if present else 0, length if present else 0, present * length)

    @classmethod
    def of_lengths(cls, lengths: Distribution, total: int, missing: int = 0) -> "_Level":
        return cls(lengths.values, missing, int(lengths.min or 0), int(lengths.max or 0), total)


def schema_text(manifest: Manifest) -> str:
    """Return the content of `schema.pbtxt`."""
    schema = schema_pb2.Schema()
    for name, info in manifest.features.items():
        _fill_schema(schema.feature.add(name=name), info, manifest, is_feature_list=False)
    if manifest.record_type == "sequence_example":
        sequence = schema.feature.add(name=SEQUENCE, type=schema_pb2.STRUCT)
        for name, info in manifest.feature_lists.items():
            _fill_schema(sequence.struct_domain.feature.add(name=name), info, manifest, is_feature_list=True)
    return text_format.MessageToString(schema, as_utf8=True)


def statistics_files(manifest: Manifest, statistics: Statistics) -> dict[str, bytes]:
    """Return serialized DatasetFeatureStatisticsLists by file name.

    `statistics.pb` has a dataset for each split. With several, it ends with one for them all, and each split also
    gets a file of its own, since TFDV compares splits file by file.
    """
    splits = statistics.splits
    datasets = [_dataset(name, manifest, split.records, split.features) for name, split in splits.items()]
    files = {}
    if len(splits) > 1:
        files = {f"statistics/{dataset.name}.pb": [dataset] for dataset in datasets}
        together = {
            name: pool_statistics([each.features[name] for each in splits.values()]) for name in manifest.all_features
        }
        datasets.append(_dataset(ALL_SPLITS, manifest, manifest.records, together))
    return {
        name: statistics_pb2.DatasetFeatureStatisticsList(datasets=file_datasets).SerializeToString(deterministic=True)
        for name, file_datasets in {"statistics.pb": datasets, **files}.items()
    }


def _dataset(split: str, manifest: Manifest, records: int, features: Mapping[str, FeatureStatistics]) -> Any:
    dataset = statistics_pb2.DatasetFeatureStatistics(name=split, num_examples=records)
    for name, info in manifest.all_features.items():
        is_feature_list = name in manifest.feature_lists
        entry = dataset.features.add(type=_STATISTICS_TYPES[info.type])
        entry.path.step.extend([SEQUENCE, name] if is_feature_list else [name])
        _fill_statistics(entry, features[name], info, _levels(features[name], info, is_feature_list))
    if manifest.record_type == "sequence_example":
        entry = dataset.features.add(type=_Names.STRUCT)
        entry.path.step.append(SEQUENCE)
        _fill_common(entry.struct_stats.common_stats, [_Level.of_length(1, records)])
    return dataset


def _stored_shape(info: FeatureInfo) -> list[int]:
    return [] if info.raw or info.quantize else info.shape


def _fill_schema(feature: Any, info: FeatureInfo, manifest: Manifest, *, is_feature_list: bool) -> None:
    feature.type = _SCHEMA_TYPES.get(info.type, schema_pb2.BYTES)
    shape = _stored_shape(info)
    count = {"min": 0} if -1 in shape else {"min": math.prod(shape), "max": math.prod(shape)}
    feature.presence.min_fraction = 0 if info.optional else 1
    if is_feature_list:
        feature.value_counts.value_count.add(min=0)
        feature.value_counts.value_count.add(**count)
    elif info.optional or -1 in shape:
        feature.value_count.CopyFrom(schema_pb2.ValueCount(**count))
    else:
        feature.shape.SetInParent()
        for size in shape:
            feature.shape.dim.add(size=size)
    if info.vocabulary and info.type == "int64":
        domain = feature.int_domain
        domain.name, domain.is_categorical = info.vocabulary, True
        domain.min, domain.max = 0, max(manifest.vocabularies[info.vocabulary].size - 1, 0)
        if isinstance(info.fill, int):
            domain.min, domain.max = min(domain.min, info.fill), max(domain.max, info.fill)
    elif info.image:
        feature.image_domain.SetInParent()


def _levels(summary: FeatureStatistics, info: FeatureInfo, is_feature_list: bool) -> list[_Level]:
    """Return the nesting levels, outermost first: a feature list's steps, and then the values."""
    shape, levels = _stored_shape(info), []
    cells, missing, lengths = summary.count, summary.missing, summary.lengths
    if is_feature_list and lengths:
        steps = summary.step_lengths.values if summary.step_lengths else summary.values // math.prod(info.shape)
        levels.append(_Level.of_lengths(lengths, steps, missing))
        cells, missing, lengths = steps, 0, summary.step_lengths
    if -1 in shape and lengths:
        return [*levels, _Level.of_lengths(lengths, summary.values, missing)]
    return [*levels, _Level.of_length(math.prod(shape), cells, missing)]


def _fill_statistics(entry: Any, summary: FeatureStatistics, info: FeatureInfo, levels: list[_Level]) -> None:
    if info.type == "bytes":
        stats = entry.bytes_stats
        if summary.mean_bytes is not None:
            stats.unique, stats.avg_num_bytes = summary.distinct, summary.mean_bytes
        elif levels[-1].total:
            stats.avg_num_bytes = summary.values * stored_dtype(info.raw).itemsize / levels[-1].total
    elif info.type == "string":
        stats = entry.string_stats
        stats.unique, stats.avg_length = summary.distinct or 0, summary.mean_bytes or 0
        for rank, common in enumerate(summary.commonest or []):
            stats.top_values.add(value=common.value, frequency=common.count)
            stats.rank_histogram.buckets.add(
                low_rank=rank, high_rank=rank, label=common.value, sample_count=common.count
            )
    else:
        stats = entry.num_stats
        _fill_numbers(stats, summary)
    _fill_common(stats.common_stats, levels)


def _fill_common(common: Any, levels: list[_Level]) -> None:
    """Fill in TFDV's common statistics, which count the values of all a record's steps together.

    If the steps vary in length, the minimum and maximum are only bounds.
    """
    whole = levels[0]
    if len(levels) > 1:
        steps, values = levels
        _fill_level(common.presence_and_valency_stats.add(), steps)
        _fill_level(common.presence_and_valency_stats.add(), values)
        shortest, longest = steps.shortest * values.shortest, steps.longest * values.longest
        whole = _Level(steps.present, steps.missing, shortest, longest, values.total)
    _fill_level(common, whole)
    common.avg_num_values = whole.total / max(whole.present, 1)


def _fill_level(message: Any, level: _Level) -> None:
    message.num_non_missing, message.num_missing = level.present, level.missing
    message.min_num_values, message.max_num_values, message.tot_num_values = level.shortest, level.longest, level.total


def _fill_numbers(stats: Any, summary: FeatureStatistics) -> None:
    if summary.quantiles is None:
        return
    stats.mean, stats.std_dev, stats.num_zeros = summary.mean, summary.deviation, summary.zeros
    stats.min, stats.max, stats.median = summary.min, summary.max, summary.quantiles["0.5"]
    if summary.histogram:
        standard = stats.histograms.add(num_nan=summary.nan)
        for (low, high), count in zip(pairwise(summary.histogram.edges), summary.histogram.counts, strict=True):
            standard.buckets.add(low_value=low, high_value=high, sample_count=count)
    finite = summary.values - (summary.nan or 0) - (summary.positive_infinity or 0) - (summary.negative_infinity or 0)
    deciles = stats.histograms.add(num_nan=summary.nan, type=statistics_pb2.Histogram.QUANTILES)
    for low, high in pairwise([stats.min, *(summary.quantiles[f"0.{tenth}"] for tenth in range(1, 10)), stats.max]):
        deciles.buckets.add(low_value=low, high_value=high, sample_count=finite / 10)
