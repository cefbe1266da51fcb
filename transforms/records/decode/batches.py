"""Decode a dataset's records to Arrow batches, with the types and shapes in its manifest."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    Mask,
    data_of,
    list_array,
    number_array,
    offsets_from,
    offsets_of,
)
from recordmill.transforms.kernels.spans import Spans, as_bytes
from recordmill.transforms.records.decode.examples import ParsedRecords
from recordmill.transforms.records.decode.frames import Frames
from recordmill.transforms.records.raw_numbers import stored_dtype, unpack
from recordmill.transforms.rows.row_errors import RowError, row_errors_at


def to_batch(frames: Frames, manifest: Manifest, names: Sequence[str] | None, path: str) -> pa.RecordBatch:
    """Decode records, or raise `InputError` for the first that does not match the manifest.

    Args:
        names: The features to decode, or None for all.
        path: The file's name, for the error message.
    """
    records, columns = ParsedRecords(frames.payloads), {}
    row_errors = list(records.row_errors)
    for name in manifest.all_features if names is None else names:
        is_feature_list = name in manifest.feature_lists
        columns[name], found = _decode_feature(records, name, manifest.all_features[name], is_feature_list)
        row_errors += [row_error.with_subject(name) for row_error in found]
    if row_errors:
        row_error = min(row_errors, key=lambda row_error: row_error.rows[0])
        raise InputError(
            f"{path}: {frames.describe_position(row_error.rows[0])}: {row_error.describe(row_error.rows[0])}"
        )
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def arrow_schema(manifest: Manifest, names: Sequence[str] | None = None) -> pa.Schema:
    """Return the schema of a dataset's batches.

    There is one level of lists for the steps of a feature list, and one for each dimension. An absent feature is null.
    """
    nothing = np.zeros(0, np.int64)
    return to_batch(Frames(Spans(as_bytes(b""), nothing, nothing), nothing, 0), manifest, names, "").schema


def unpack_strings(
    strings: pa.Array, raw: str | None, quantize: tuple[float, float] | None
) -> tuple[Indices, pa.Array, list[RowError]]:
    """Unpack byte strings without nulls. Return the offsets of each string's numbers, the numbers and row errors.

    A string that ends in the middle of a number is an error, and yields no numbers.
    """
    width, offsets = stored_dtype(raw).itemsize, offsets_of(strings)
    sizes, data = np.diff(offsets), data_of(strings)[offsets[0] : offsets[-1]]
    whole = sizes % width == 0
    numbers = unpack(data if whole.all() else data[np.repeat(whole, sizes)], raw, quantize)
    items = number_array(numbers.view(np.uint8)).cast(pa.bool_()) if raw == "bool" else number_array(numbers)
    row_errors = row_errors_at(
        np.flatnonzero(~whole), Reason.WRONG_SHAPE, lambda at: f"{sizes[at]} bytes are not a whole number of {raw}"
    )
    return offsets_from(sizes * whole // width), items, row_errors


def validity_mask(lists: pa.Array) -> Mask | None:
    """Like `valid_of`, but without Arrow's conversion to NumPy, which imports pandas."""
    if not lists.null_count:
        return None
    bits = np.unpackbits(as_bytes(lists.buffers()[0]), count=lists.offset + len(lists), bitorder="little")
    return bits[lists.offset :].view(np.bool_)


def _decode_feature(
    records: ParsedRecords, name: str, info: FeatureInfo, is_feature_list: bool
) -> tuple[pa.Array, list[RowError]]:
    stored, kind = (
        records.feature(name, is_feature_list=is_feature_list),
        "bytes" if info.type == "string" else info.type,
    )
    cells, row_errors = _reshape_cells(stored.cells(kind), info)
    column, row_errors = stored.by_record(
        cells, stored.mismatches(kind) + row_errors + (_missing_errors(cells) if is_feature_list else [])
    )
    return column, row_errors + ([] if info.optional else _missing_errors(column))


def _missing_errors(values: pa.Array) -> list[RowError]:
    present = validity_mask(values)
    return (
        [] if present is None else row_errors_at(np.flatnonzero(~present), Reason.MISSING_VALUE, "the value is missing")
    )


def _reshape_cells(cells: pa.Array, info: FeatureInfo) -> tuple[pa.Array, list[RowError]]:
    """Reshape flat lists of stored values to the feature's shape. If there are row errors, the result is unusable."""
    offsets, items, present, row_errors = offsets_of(cells), cells.values, validity_mask(cells), []
    if info.raw or info.quantize:
        inner, items, found = unpack_strings(items, info.raw, info.quantize)
        offsets, row_errors = inner[offsets], [row_error.for_lists(offsets) for row_error in found]
    elif info.type == "string":
        found = row_errors_at(Spans.of(items).not_utf8(), Reason.BAD_ENCODING, "the text is not UTF-8")
        items, row_errors = items.view(STRING), [row_error.for_lists(offsets) for row_error in found]
    shape, lengths, size = info.shape, np.diff(offsets), abs(math.prod(info.shape))
    wrong = lengths % size != 0 if shape[:1] == [-1] else lengths != size
    row_errors += row_errors_at(
        np.flatnonzero(wrong if present is None else wrong & present),
        Reason.WRONG_SHAPE,
        lambda at: f"{lengths[at]} values do not fit the shape {shape}",
    )
    if row_errors:
        return cells, row_errors
    if not shape:
        return (items if present is None else items.take(number_array(offsets[:-1], present))), []
    for dimension in reversed(shape[1:]):
        items = list_array(np.arange(0, len(items) + 1, dimension), items)
    return list_array(offsets // math.prod(shape[1:]), items, present), []
