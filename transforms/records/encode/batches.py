"""Encode a batch of rows as the framed records of each split, rejecting the rows that do not fit the features."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError, SpecError, error_location
from recordmill.schemas.features import Feature
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import ENCODE, Count
from recordmill.transforms.kernels.arrays import Indices, leaf_type
from recordmill.transforms.records.encode.features import Conformed, conform, default_sizes, pack_values, to_values
from recordmill.transforms.records.encode.wire import Encoder, FeatureValues
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.hidden_columns import with_source_positions


@dataclass(frozen=True)
class EncodedRecords:
    """The records of one split from one batch."""

    split: int
    rows: Batch
    """The rows' positions and hidden columns, without their other columns."""
    framed: pa.Array
    values: dict[str, FeatureValues]
    """Each feature's values, before `raw` or `quantize` turns them into bytes."""
    defaulted: dict[str, int]
    """For each feature, the number of rows that got its `default`."""


def encode_batch(batch: Batch, spec: Spec, counter: RowCounter) -> Iterator[EncodedRecords]:
    """Reject the rows that do not fit the features, and encode the others in slices of a bounded size."""
    for chunk in batch.unshare_in_slices({spec.column_of(name) for name in spec.all_features}):
        added: Indices | int = 0
        for name, feature in spec.all_features.items():
            with error_location(*spec.location_of(name)):
                column = chunk.column(feature.from_ or name)
                _refuse_rounded_times(column, feature)
                added += default_sizes(column, feature, is_feature_list=name not in spec.features)
        for rows in chunk.slices(np.broadcast_to(added, len(chunk))) if np.any(added) else [chunk]:
            yield from encode_rows(rows, spec, counter)


def _refuse_rounded_times(column: pa.Array, feature: Feature) -> None:
    if feature.value_type == "float32" and pa.types.is_timestamp(leaf_type(column.type)):
        raise SpecError(
            "float32 would round these timestamps to about two minutes; write `type: int64` for whole seconds, "
            "or `raw: float64` to keep their fractions"
        )


def encode_rows(batch: Batch, spec: Spec, counter: RowCounter) -> Iterator[EncodedRecords]:
    """Encode rows without shared columns all at once, skipping the spec checks that only a build makes."""
    counter.count(ENCODE, Count.IN, len(batch))
    columns: dict[str, Conformed] = {}
    row_errors = []
    for name, feature in spec.all_features.items():
        with error_location(*spec.location_of(name)):
            column = batch.column(feature.from_ or name)
            columns[name], found = conform(
                column, feature, is_feature_list=name not in spec.features, decimal=spec.decimal
            )
        row_errors += [row_error.with_subject(name) for row_error in found]
    keep = counter.reject_to_mask(ENCODE, batch, row_errors)
    counter.count(ENCODE, Count.OUT, keep.sum())
    bare = Batch({}, batch.position, batch.split, batch.child_indices, batch.hidden)
    for split in np.flatnonzero(np.bincount(batch.split[keep])).tolist():
        chosen = keep & (batch.split == split)
        if chosen.all():
            yield _encode_split(split, bare, columns, spec)
        else:
            rows = np.flatnonzero(chosen)
            yield _encode_split(
                split, bare.take(rows), {name: column.take(rows) for name, column in columns.items()}, spec
            )


def _encode_split(split: int, rows: Batch, columns: dict[str, Conformed], spec: Spec) -> EncodedRecords:
    features = spec.all_features
    values = {
        name: to_values(name, column.array, features[name], is_feature_list=name not in spec.features)
        for name, column in columns.items()
    }
    stored = [pack_values(values[name], feature) for name, feature in features.items()]
    context, lists = stored[: len(spec.features)], stored[len(spec.features) :]
    encoder = Encoder(len(rows), context, None if spec.feature_lists is None else lists)
    limit, largest = spec.limits.max_record_size, encoder.sizes.argmax()
    if encoder.sizes[largest] > limit:
        raise InputError(
            f"this row makes a record of {format_size(encoder.sizes[largest])}, "
            f"over the limit of {format_size(limit)}; raise limits.max_record_size if that is meant",
            int(with_source_positions(rows).position[largest]),
        )
    defaulted = {name: int(column.defaulted.sum()) for name, column in columns.items() if column.defaulted is not None}
    return EncodedRecords(split, rows, encoder.write(), values, defaulted)
