"""The `tf.data` pipeline: records are shuffled and batched while still serialized, and parsed a batch at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from recordmill.loaders.batches import read_ranges
from recordmill.loaders.options import INTERLEAVED, Names, Selection, check_names, check_positive, split_label
from recordmill.loaders.tf_parser import Parser, pad_rows
from recordmill.schemas.errors import SpecError
from recordmill.transforms.records.decode.shard_checks import MAX_FULL_CHECK_BYTES, check_shard
from recordmill.transforms.storage import storage

_BOUNDARIES = [round(8 * 2 ** (step / 2)) for step in range(24)]
_PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": True}
_no_autograph = tf.autograph.experimental.do_not_convert
"""Turns off AutoGraph, which nothing here needs and whose rewriting of source is slow."""


@dataclass(frozen=True)
class Batching:
    """The validated batching options of `tf_dataset`."""

    size: int | None
    repeat: bool | int
    hosts: int
    bucket_by: str | None
    boundaries: Sequence[int] | None
    drop_remainder: bool
    pad_final_batch: bool

    def __post_init__(self) -> None:
        check_positive(batch_size=self.size, repeat=None if self.repeat is False else self.repeat)
        if self.size is None and (self.bucket_by or self.drop_remainder or self.pad_final_batch):
            raise SpecError("`bucket_by`, `drop_remainder` and `pad_final_batch` need a `batch_size`")
        if self.pad_final_batch and (self.drop_remainder or self.repeat is True):
            raise SpecError("with `drop_remainder` or `repeat=True` there is no final batch to pad")
        if self.boundaries is not None and not self.bucket_by:
            raise SpecError("`bucket_boundaries` needs `bucket_by`")

    @property
    def passes(self) -> int | None:
        """The number of passes, or None for no end."""
        return None if self.repeat is True else int(self.repeat) or 1


def serialized_records(selection: Selection, buffer: int | None, seed: int) -> tf.data.Dataset:
    """Return one pass over the serialized records. With a shuffle `buffer`, each iteration has a new order."""
    ranges = selection.ranges
    if not ranges:
        return tf.data.Dataset.from_tensor_slices(tf.constant([], tf.string))
    indices = tf.data.Dataset.range(len(ranges))
    local = not storage.is_remote(selection.folder)
    if local:
        _check_shards(selection)
    native = local and selection.manifest.format == "tfrecord"
    read = _no_autograph(_native_reader(selection) if native else _python_reader(selection))
    if buffer is None:
        records = indices.flat_map(read)
    else:
        seed = _host_seed(seed, selection)
        records = indices.shuffle(len(ranges), seed).interleave(read, INTERLEAVED).shuffle(buffer, seed + 1)
    return records.apply(tf.data.experimental.assert_cardinality(len(selection)))


def parsed_batches(
    records: tf.data.Dataset, selection: Selection, batching: Batching, parser: Parser, label: Names | None, seed: int
) -> tf.data.Dataset:
    """Repeat, batch and parse serialized records. Single records are also parsed in batches, and then unbatched."""
    size, images = batching.size, parser.images
    if images and size and not images.size:
        raise SpecError("images in a batch must be of one size; give Images(size=(height, width))")

    def convert(serialized: tf.Tensor, random: Any = 0, *, blank: bool = False) -> Any:
        tensors = {name: value[:0] if blank else value for name, value in parser.parse(serialized).items()}
        tensors = parser.decode_images(tensors, random) if images else tensors
        if size is None:
            return tensors
        tensors = parser.finish(tensors)
        if batching.pad_final_batch:
            tensors = {name: pad_rows(value, size, parser.dummy_row_fill(name)) for name, value in tensors.items()}
        elif batching.drop_remainder:
            tensors = {name: _with_static_rows(value, size) for name, value in tensors.items()}
        return split_label(tensors, label)

    # With dropping or padding, every host gets the same number of batches, so that none waits forever for another.
    fewest, ours, most = _batch_counts(selection, batching)
    records = records if batching.passes == 1 else records.repeat(batching.passes)
    if size is None:
        batches = records.batch(1 if images else selection.records_in(1 << 20, 512))
    elif batching.bucket_by:
        batches = _bucket_by_length(records, selection, batching)
    else:
        batches = records.batch(size, batching.drop_remainder)
        batches = batches.take(fewest) if batching.drop_remainder and batching.passes else batches
    if images:
        randoms = tf.data.Dataset.random(_host_seed(seed, selection) + 2, rerandomize_each_iteration=True)
        batches = tf.data.Dataset.zip(batches, randoms)
    dataset = batches.map(_no_autograph(convert), **_PARALLEL)
    if batching.pad_final_batch and not batching.bucket_by and ours < most:
        # TensorFlow cannot parse an empty batch of SequenceExamples, so parse one record and then drop it.
        sample = serialized_records(replace(selection, start=0, stop=1), None, 0).batch(1)
        dataset = dataset.concatenate(
            sample.map(_no_autograph(lambda batch: convert(batch, blank=True))).repeat(most - ours)
        )
    dataset = dataset.prefetch(tf.data.AUTOTUNE).with_options(_options(batching))
    if size is not None:
        return dataset
    dataset = dataset.unbatch()
    if parser.varying or label is not None:
        dataset = dataset.map(_no_autograph(lambda tensors: split_label(parser.finish(tensors), label)))
    count = len(selection) * (batching.passes or 0)
    endless = batching.passes is None and len(selection)
    return dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY if endless else count))


def _options(batching: Batching) -> tf.data.Options:
    """Set auto-sharding: off if `shard` has already divided the data, and never by file, since files may be too few."""
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policies.OFF if batching.hosts > 1 else policies.DATA
    return options


def _host_seed(seed: int, selection: Selection) -> int:
    """Derive a seed that differs between hosts."""
    return int(np.random.default_rng([seed % 2**64, selection.start]).integers(1, 2**30))


def _check_shards(selection: Selection) -> None:
    """Check the shards now. A check within the graph would need Python, and the graph could then not be saved."""
    shards = [record_range.shard for record_range in selection.ranges]
    whole = sum(shard.bytes for shard in shards) <= MAX_FULL_CHECK_BYTES
    with ThreadPoolExecutor(INTERLEAVED) as pool:
        list(pool.map(lambda shard: check_shard(selection.folder, shard, whole=whole), shards))


def _native_reader(selection: Selection) -> Any:
    """Return a function that reads the range with a given index through `TFRecordDataset`."""
    ranges, compression = selection.ranges, "GZIP" if selection.manifest.compression == "gzip" else ""
    paths = [storage.join(selection.folder, record_range.shard.path) for record_range in ranges]
    starts, stops = np.array([(record_range.start, record_range.stop) for record_range in ranges], np.int64).T
    whole = all(record_range.stop - record_range.start == record_range.shard.records for record_range in ranges)

    def read(index: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(tf.gather(paths, index), compression, buffer_size=1 << 20)
        return records if whole else records.take(tf.gather(stops, index)).skip(tf.gather(starts, index))

    return read


def _python_reader(selection: Selection) -> Any:
    """Like `_native_reader`, for ArrayRecord and remote stores. Python fetches blocks, and TensorFlow splits them."""
    ranges = selection.ranges

    def blocks(index: int) -> Iterator[tuple[bytes, Any, Any]]:
        for frames in read_ranges(selection, ranges[index]):
            spans = frames.payloads
            yield spans.data.tobytes(), spans.starts, spans.ends - spans.starts

    def read(index: tf.Tensor) -> tf.data.Dataset:
        signature = tf.TensorSpec([], tf.string), tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.int64)
        fetched = tf.data.Dataset.from_generator(blocks, args=[index], output_signature=signature).prefetch(2)
        return fetched.map(_no_autograph(lambda *block: tf.reshape(tf.strings.substr(*block), [-1]))).unbatch()

    return read


def _batch_counts(selection: Selection, batching: Batching) -> tuple[int, int, int]:
    """Return the fewest full batches of any host, this host's batches, and the most batches of any host."""
    size, passes = batching.size or 1, batching.passes or 0
    fewest, spare = divmod(selection.total, batching.hosts)
    return fewest * passes // size, -(-len(selection) * passes // size), -(-(fewest + bool(spare)) * passes // size)


def _bucket_by_length(records: tf.data.Dataset, selection: Selection, batching: Batching) -> tf.data.Dataset:
    """Batch together the serialized records whose `bucket_by` lists have similar lengths."""
    name, size = str(batching.bucket_by), batching.size
    check_names("feature", [name], selection.manifest.all_features)
    parser = Parser(selection.manifest, [name])
    if not parser.varying:
        raise SpecError(f"`bucket_by` takes a list of varying length, but {name!r} has a fixed shape")
    boundaries = np.array(sorted(_BOUNDARIES if batching.boundaries is None else batching.boundaries), np.int64)

    def with_buckets(serialized: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        lengths = parser.parse(serialized)[name].row_lengths()
        return serialized, tf.searchsorted(boundaries, lengths, side="right", out_type=tf.int64)

    keyed = records.batch(selection.records_in(1 << 20, 512)).map(_no_autograph(with_buckets), **_PARALLEL).unbatch()
    windows = keyed.group_by_window(
        _no_autograph(lambda _, bucket: bucket),
        _no_autograph(lambda _, window: window.batch(size, batching.drop_remainder)),
        size,
    )
    return windows.map(_no_autograph(lambda serialized, _: serialized))


def _with_static_rows(value: Any, rows: int) -> Any:
    """Give a dense tensor a static batch size."""
    return tf.ensure_shape(value, [rows, *value.shape[1:]]) if isinstance(value, tf.Tensor) else value
