"""A dataset's splits as Parquet or npz files."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from recordmill.loaders import Dataset
from recordmill.loaders.arrays import Flat, flatten
from recordmill.loaders.batches import record_batches, to_table
from recordmill.loaders.options import Selection, fillers, select, value_type
from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import offsets_from
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.storage import storage
from recordmill.transforms.tfrecord.decode.shards import arrow_schema

_ROW_GROUP_BYTES = 64 << 20


def export_splits(
    dataset: Dataset, output: str, kind: str | None, split: str | None, features: Sequence[str] | None
) -> Iterator[tuple[str, int]]:
    """Write each file, and give its path and its number of records."""
    target, splits = storage.resolve(".", output), list(dataset.splits) if split is None else [split]
    suffix = os.path.splitext(target)[1][1:].lower()
    if suffix not in _WRITERS:
        kind = kind or "parquet"
        paths = {name: storage.join(target, f"{name}.{kind}") for name in splits}
    elif kind not in (None, suffix):
        raise SpecError(f"--format {kind} does not fit the name {output}")
    elif len(splits) > 1:
        raise SpecError(f"one file takes one split; choose from {', '.join(splits)} with --split, or give a folder")
    else:
        kind, paths = suffix, {splits[0]: target}
    for name, path in paths.items():
        selection = select(dataset.path, dataset.manifest, name, features)
        with storage.open_write(path) as file:
            _WRITERS[kind](selection, file)
        yield path, len(selection)


def _write_parquet(selection: Selection, file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, arrow_schema(selection.manifest, selection.names)) as writer:
        for batch in record_batches(selection, selection.records_in(_ROW_GROUP_BYTES, 1 << 20), None, ()):
            writer.write_batch(batch)


def _write_npz(selection: Selection, file: BinaryIO) -> None:
    """Not by `np.savez`, which takes the names as keyword arguments and needs all the arrays at once."""
    table, manifest = to_table(selection), selection.manifest
    fill, written = fillers(manifest, None), set()
    with zipfile.ZipFile(file, "w") as archive:
        for name in selection.names:
            info = manifest.all_features[name]
            flat = flatten(table[name].combine_chunks(), manifest, name)
            for suffix, array in _arrays(flat, len(table), value_type(info), info.optional, fill[name]):
                if (key := name + suffix) in written or "\0" in key:
                    raise SpecError(
                        f"an npz file cannot hold an array named {key!r} here; choose features with --feature"
                    )
                written.add(key)
                with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _arrays(
    flat: Flat, rows: int, kind: str, optional: bool, fill: tuple[Any, Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Arrays that load without pickle: the padded values, and what tells them from the padding."""
    values = flat.padded(*fill)
    if kind == "bytes":
        sizes = np.fromiter(map(len, values.flat), np.int64, values.size)
        padded = Flat(as_bytes(b"".join(values.flat)), [offsets_from(sizes)], None).padded(0, 0)
        yield "", padded.reshape(*values.shape, padded.shape[1])
        yield ".sizes", sizes.reshape(values.shape)
    else:
        yield "", values.astype(str) if kind == "string" else values
    for depth, offsets in enumerate(flat.levels):
        yield (".lengths", ".step_lengths")[depth], Flat(np.diff(offsets), flat.levels[:depth], None).padded(0, 0)
    if optional:
        yield ".present", np.ones(rows, np.bool_) if flat.present is None else flat.present


_WRITERS = {"parquet": _write_parquet, "npz": _write_npz}
