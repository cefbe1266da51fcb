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
from recordmill.transforms.records.packing import stored_dtype, unpack
from recordmill.transforms.rows.faults import Fault, faults_at


def to_batch(frames: Frames, manifest: Manifest, names: Sequence[str] | None, path: str) -> pa.RecordBatch:
    """Decode records, or raise `InputError` for the first that does not match the manifest.

    Args:
        names: The features to decode, or None for all.
        path: The file's name, for the error message.
    """
    records, columns = ParsedRecords(frames.payloads), {}
    faults = list(records.faults)
    for name in manifest.all_features if names is None else names:
        stepped = name in manifest.feature_lists
        columns[name], found = _decode_feature(records, name, manifest.all_features[name], stepped)
        faults += [row_error.about(name) for row_error in found]
    if faults:
        row_error = min(faults, key=lambda row_error: row_error.rows[0])
        raise InputError(f"{path}: {frames.place(row_error.rows[0])}: {row_error.describe(row_error.rows[0])}")
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def arrow_schema(manifest: Manifest, names: Sequence[str] | None = None) -> pa.Schema:
    """Return the schema of a dataset's batches.

    There is one level of lists for the steps of a feature list, and one for each dimension. An absent feature is null.
    """
    nothing = np.zeros(0, np.int64)
    return to_batch(Frames(Spans(as_bytes(b""), nothing, nothing), nothing, 0), manifest, names, "").schema


def unpacked(
    strings: pa.Array, raw: str | None, quantize: tuple[float, float] | None
) -> tuple[Indices, pa.Array, list[Fault]]:
    """Unpack byte strings without nulls. Return the offsets of each string's numbers, the numbers and row errors.

    A string that ends in the middle of a number is an error, and yields no numbers.
    """
    width, offsets = stored_dtype(raw).itemsize, offsets_of(strings)
    sizes, data = np.diff(offsets), data_of(strings)[offsets[0] : offsets[-1]]
    whole = sizes % width == 0
    numbers = unpack(data if whole.all() else data[np.repeat(whole, sizes)], raw, quantize)
    items = number_array(numbers.view(np.uint8)).cast(pa.bool_()) if raw == "bool" else number_array(numbers)
    faults = faults_at(
        np.flatnonzero(~whole), Reason.WRONG_SHAPE, lambda at: f"{sizes[at]} bytes are not a whole number of {raw}"
    )
    return offsets_from(sizes * whole // width), items, faults


def present_in(lists: pa.Array) -> Mask | None:
    """Like `valid_of`, but without Arrow's conversion to NumPy, which imports pandas."""
    if not lists.null_count:
        return None
    bits = np.unpackbits(as_bytes(lists.buffers()[0]), count=lists.offset + len(lists), bitorder="little")
    return bits[lists.offset :].view(np.bool_)


def _decode_feature(
    records: ParsedRecords, name: str, info: FeatureInfo, stepped: bool
) -> tuple[pa.Array, list[Fault]]:
    stored, kind = records.feature(name, stepped=stepped), "bytes" if info.type == "string" else info.type
    cells, faults = _reshape_cells(stored.cells(kind), info)
    column, faults = stored.by_record(
        cells, stored.mismatches(kind) + faults + (_missing_errors(cells) if stepped else [])
    )
    return column, faults + ([] if info.optional else _missing_errors(column))


def _missing_errors(values: pa.Array) -> list[Fault]:
    present = present_in(values)
    return [] if present is None else faults_at(np.flatnonzero(~present), Reason.MISSING_VALUE, "the value is missing")


def _reshape_cells(cells: pa.Array, info: FeatureInfo) -> tuple[pa.Array, list[Fault]]:
    """Reshape flat lists of stored values to the feature's shape. If there are row errors, the result is unusable."""
    offsets, items, present, faults = offsets_of(cells), cells.values, present_in(cells), []
    if info.raw or info.quantize:
        inner, items, found = unpacked(items, info.raw, info.quantize)
        offsets, faults = inner[offsets], [row_error.of_lists(offsets) for row_error in found]
    elif info.type == "string":
        found = faults_at(Spans.of(items).not_utf8(), Reason.BAD_ENCODING, "the text is not UTF-8")
        items, faults = items.view(STRING), [row_error.of_lists(offsets) for row_error in found]
    shape, lengths, size = info.shape, np.diff(offsets), abs(math.prod(info.shape))
    wrong = lengths % size != 0 if shape[:1] == [-1] else lengths != size
    faults += faults_at(
        np.flatnonzero(wrong if present is None else wrong & present),
        Reason.WRONG_SHAPE,
        lambda at: f"{lengths[at]} values do not fit the shape {shape}",
    )
    if faults:
        return cells, faults
    if not shape:
        return (items if present is None else items.take(number_array(offsets[:-1], present))), []
    for dimension in reversed(shape[1:]):
        items = list_array(np.arange(0, len(items) + 1, dimension), items)
    return list_array(offsets // math.prod(shape[1:]), items, present), []
