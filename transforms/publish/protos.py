"""This module writes the schema and statistics as tensorflow-metadata, for TFX and TensorFlow Data Validation."""

import math
from itertools import pairwise
from typing import Any

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.statistics import FeatureStatistics, Statistics

SEQUENCE = "##SEQUENCE##"
"""The struct feature under which TFX expects a SequenceExample's feature lists."""
_Names = statistics_pb2.FeatureNameStatistics
_SCHEMA_TYPES = {"int64": schema_pb2.INT, "float32": schema_pb2.FLOAT}
_STATISTICS_TYPES = {"int64": _Names.INT, "float32": _Names.FLOAT, "string": _Names.STRING, "bytes": _Names.BYTES}


def schema_text(manifest: Manifest) -> str:
    schema = schema_pb2.Schema()
    for name, info in manifest.features.items():
        _fill_schema(schema.feature.add(name=name), info, manifest, stepped=False)
    if manifest.record_type == "sequence_example":
        sequence = schema.feature.add(name=SEQUENCE, type=schema_pb2.STRUCT)
        for name, info in manifest.feature_lists.items():
            _fill_schema(sequence.struct_domain.feature.add(name=name), info, manifest, stepped=True)
    return text_format.MessageToString(schema, as_utf8=True)


def statistics_bytes(manifest: Manifest, statistics: Statistics) -> bytes:
    """Return a serialized DatasetFeatureStatisticsList with a dataset for each split."""
    message = statistics_pb2.DatasetFeatureStatisticsList()
    for split, figures in statistics.splits.items():
        dataset = message.datasets.add(name=split, num_examples=figures.records)
        for name, info in manifest.all_features.items():
            entry = dataset.features.add(type=_STATISTICS_TYPES[info.type])
            entry.path.step.extend([name] if name in manifest.features else [SEQUENCE, name])
            _fill_statistics(entry, figures.features[name], info)
    return message.SerializeToString(deterministic=True)


def _fill_schema(feature: Any, info: FeatureInfo, manifest: Manifest, *, stepped: bool) -> None:
    feature.type = _SCHEMA_TYPES.get(info.type, schema_pb2.BYTES)
    shape = [] if info.raw or info.quantize else info.shape
    feature.presence.min_fraction = 0 if info.optional else 1
    if -1 in shape:
        feature.value_count.min = 0
    elif info.optional or stepped:
        feature.value_count.min = feature.value_count.max = math.prod(shape)
    else:
        feature.shape.SetInParent()
        for size in shape:
            feature.shape.dim.add(size=size)
    if info.vocabulary and info.type == "int64":
        domain = feature.int_domain
        domain.name, domain.is_categorical = info.vocabulary, True
        domain.min, domain.max = 0, max(manifest.vocabularies[info.vocabulary].size - 1, 0)
    elif info.image:
        feature.image_domain.SetInParent()


def _fill_statistics(entry: Any, figures: FeatureStatistics, info: FeatureInfo) -> None:
    if info.type == "bytes":
        stats = entry.bytes_stats
        if figures.mean_bytes is not None:
            stats.unique, stats.avg_num_bytes = figures.distinct, figures.mean_bytes
    elif info.type == "string":
        stats = entry.string_stats
        stats.unique, stats.avg_length = figures.distinct or 0, figures.mean_bytes or 0
        for rank, common in enumerate(figures.commonest or []):
            stats.top_values.add(value=common.value, frequency=common.count)
            stats.rank_histogram.buckets.add(
                low_rank=rank, high_rank=rank, label=common.value, sample_count=common.count
            )
    else:
        stats = entry.num_stats
        _fill_numbers(stats, figures)
    common, lengths = stats.common_stats, figures.lengths
    common.num_non_missing, common.num_missing, common.tot_num_values = figures.count, figures.missing, figures.values
    if figures.count:
        common.min_num_values, common.max_num_values = (
            (int(lengths.min or 0), int(lengths.max or 0)) if lengths else (1, 1)
        )
        common.avg_num_values = (lengths.mean or 0) if lengths else 1


def _fill_numbers(stats: Any, figures: FeatureStatistics) -> None:
    if figures.histogram is None or figures.quantiles is None:
        return
    stats.mean, stats.std_dev, stats.num_zeros = figures.mean, figures.deviation, figures.zeros
    stats.min, stats.max, stats.median = figures.min, figures.max, figures.quantiles["0.5"]
    standard = stats.histograms.add(num_nan=figures.nan)
    for (low, high), count in zip(pairwise(figures.histogram.edges), figures.histogram.counts, strict=True):
        standard.buckets.add(low_value=low, high_value=high, sample_count=count)
    deciles = stats.histograms.add(num_nan=figures.nan, type=statistics_pb2.Histogram.QUANTILES)
    for low, high in pairwise([stats.min, *(figures.quantiles[f"0.{tenth}"] for tenth in range(1, 10)), stats.max]):
        deciles.buckets.add(low_value=low, high_value=high, sample_count=sum(figures.histogram.counts) / 10)
