"""One version of a dataset, and the ways to read it."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from recordmill.loaders import arrays, batches
from recordmill.loaders.finding import find_version
from recordmill.loaders.options import Images, Lists, Names, check_positive, select, shards_of
from recordmill.loaders.padding import check_padding
from recordmill.loaders.shares import Share
from recordmill.loaders.tokenizer import Tokenizer, open_tokenizer
from recordmill.schemas.errors import SpecError
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.storage import storage

if TYPE_CHECKING:
    import pandas as pd
    import tensorflow as tf
    import torch

    from recordmill.loaders.random_access import RandomAccess
    from recordmill.loaders.serving import Server


def open_dataset(path: str | os.PathLike[str], version: str | None = None) -> "Dataset":
    """Open the current or the named version of a dataset, on a disk or at a URL. `path` may be a version's folder."""
    return Dataset(*find_version(path, version))


class Dataset:
    """What `open_dataset` gives. Versions published later do not affect it. docs/reading.md describes the options."""

    def __init__(self, path: str, manifest: Manifest) -> None:
        self.path = path
        """The version's folder."""
        self.manifest = manifest

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_server"}

    def __repr__(self) -> str:
        return f"Dataset({self.manifest.name!r}, version={self.version!r}, splits={self.splits})"

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def splits(self) -> dict[str, int]:
        """The number of records in each split."""
        return {name: split.records for name, split in self.manifest.splits.items()}

    def files(self, split: Names = "train") -> list[str]:
        """The paths of a split's shards, in stored order."""
        return [storage.join(self.path, shard.path) for shard in shards_of(self.manifest, split)]

    def tf_dataset(
        self,
        split: Names = "train",
        batch_size: int | None = None,
        *,
        features: Names | None = None,
        label: Names | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        repeat: bool | int = False,
        shard: tuple[int, int] = (0, 1),
        lists: Lists = "padded",
        fill: Mapping[str, Any] | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
        drop_remainder: bool = False,
        pad_final_batch: bool = False,
        images: Images | None = None,
    ) -> "tf.data.Dataset":
        """Dicts of tensors, or with `label` pairs: by default one pass in stored order, with lists padded."""
        require_extra("tensorflow", "tf_dataset")
        from recordmill.loaders.tf_data import Batching, parsed_batches, serialized_records
        from recordmill.loaders.tf_parser import Parser

        selection = select(self.path, self.manifest, split, features, label, shard)
        batching = Batching(batch_size, repeat, shard[1], bucket_by, bucket_boundaries, drop_remainder, pad_final_batch)
        parser = Parser(self.manifest, selection.names, lists, fill, images)
        if lists == "padded":
            check_padding(selection, fill, label, batch_size)
        records = serialized_records(selection, selection.buffer_size(shuffle_buffer) if shuffle else None, seed)
        return parsed_batches(records, selection, batching, parser, label, seed)

    def feature_spec(self) -> dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]:
        """What `tf.io.parse_*` takes: a dict or, for SequenceExamples, the context's dict and the feature lists'."""
        require_extra("tensorflow", "feature_spec")
        from recordmill.loaders.tf_parser import feature_spec

        return feature_spec(self.manifest)

    def arrow_batches(
        self,
        split: Names = "train",
        batch_size: int = 1024,
        *,
        features: Names | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> Iterator[pa.RecordBatch]:
        """One pass over a split. Each dimension is a level of lists, and an absent feature is null."""
        check_positive(batch_size=batch_size)
        selection = select(self.path, self.manifest, split, features, shard=shard)
        buffer = selection.buffer_size(shuffle_buffer) if shuffle else None
        return batches.share_batches(Share.whole(selection, batch_size), buffer, seed)

    def numpy_batches(
        self,
        split: Names = "train",
        batch_size: int = 1024,
        *,
        features: Names | None = None,
        label: Names | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        shard: tuple[int, int] = (0, 1),
        lists: Literal["padded", "ragged"] = "padded",
        fill: Mapping[str, Any] | None = None,
        drop_remainder: bool = False,
    ) -> Iterator[Any]:
        """One pass over a split, as dicts of arrays or, with `label`, as pairs. All ranks must pass one `seed`."""
        check_positive(batch_size=batch_size)
        selection = select(self.path, self.manifest, split, features, label, shard)
        buffer = selection.buffer_size(shuffle_buffer) if shuffle else None
        converter = arrays.Converter(self.manifest, lists, fill, label)
        if lists == "padded":
            check_padding(selection, fill, label, batch_size)
        share = Share.level(selection, shard[1], batch_size, drop_remainder)
        return map(converter.batch, batches.share_batches(share, buffer, seed))

    def to_pandas(self, split: Names = "train", *, features: Names | None = None) -> "pd.DataFrame":
        """A whole split. Integers with missing values stay exact, in pandas' nullable types."""
        return batches.to_pandas(select(self.path, self.manifest, split, features))

    def torch_dataset(
        self,
        split: Names = "train",
        batch_size: int | None = None,
        *,
        features: Names | None = None,
        label: Names | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        shard: tuple[int, int] = (0, 1),
        fill: Mapping[str, Any] | None = None,
        drop_remainder: bool = False,
    ) -> "torch.utils.data.IterableDataset":
        """Records or padded batches for a `DataLoader`, whose workers each read a part. `set_epoch` reshuffles."""
        require_extra("torch", "torch_dataset")
        from recordmill.loaders.pytorch import TorchDataset

        check_positive(batch_size=batch_size)
        selection = select(self.path, self.manifest, split, features, label, shard)
        buffer = selection.buffer_size(shuffle_buffer) if shuffle else None
        converter = arrays.Converter(self.manifest, "padded" if batch_size else "ragged", fill, label)
        if batch_size:
            check_padding(selection, fill, label, batch_size)
        share = Share.level(selection, shard[1], batch_size or 1, drop_remainder)
        return TorchDataset(share, converter, batch_size is not None, buffer, seed)

    def random_access(
        self,
        split: Names = "train",
        *,
        features: Names | None = None,
        label: Names | None = None,
        fill: Mapping[str, Any] | None = None,
        serialized: bool = False,
    ) -> "RandomAccess":
        """Records by their number, for Grain and PyTorch's map-style loaders. It needs ArrayRecord or an index."""
        from recordmill.loaders.random_access import RandomAccess

        if serialized and not (features is None and label is None and fill is None):
            raise SpecError("`serialized` gives whole records, so it takes no `features`, `label` or `fill`")
        return RandomAccess(select(self.path, self.manifest, split, features, label), label, fill, serialized)

    def transform(
        self,
        rows: Any,
        features: Names | None = None,
        without: Names = (),
        serialized: bool = False,
        trusted: bool = False,
    ) -> Any:
        """Return what the build would have stored for raw rows: a dict, a list of them, a DataFrame or an Arrow table.

        The result has the form of `rows` or, with `serialized`, holds each record's bytes. `trusted` lets the
        version's `python` steps run. A row that the build would reject raises `InputError`.
        """
        return self._server.transform(rows, features, without, serialized, trusted)

    @functools.cached_property
    def _server(self) -> "Server":
        from recordmill.loaders.serving import Server

        return Server(self.path, self.manifest)

    def tokenizer(self, feature: str) -> Tokenizer:
        """What turns text into the ids that `feature` holds, and back."""
        return open_tokenizer(self.path, self.manifest, feature)
