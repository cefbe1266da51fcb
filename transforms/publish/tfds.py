"""This module makes the two files with which `tfds.builder_from_directory` reads a version. It does not need TFDS."""

import json
from collections.abc import Iterator
from typing import Any

from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.transforms.records.containers.registry import container_of

_FEATURES = "tensorflow_datasets.core.features"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def tfds_files(manifest: Manifest) -> dict[str, bytes]:
    """Return each file's content by name. There are none for SequenceExamples and gzip, which TFDS cannot read."""
    if manifest.record_type != "example" or manifest.compression == "gzip":
        return {}
    info = {
        "name": manifest.name,
        "version": "1.0.0",
        "description": f"Version {manifest.version}, built by recordmill {manifest.release}.",
        "fileFormat": container_of(manifest).file_format,
        "splits": list(_splits(manifest)),
    }
    features = {
        "pythonClassName": f"{_FEATURES}.features_dict.FeaturesDict",
        "featuresDict": {"features": {name: _tensor(feature) for name, feature in manifest.features.items()}},
    }
    return {
        "dataset_info.json": json.dumps(info).encode() + b"\n",
        "features.json": json.dumps(features).encode() + b"\n",
    }


def _splits(manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Yield the description of each split for TFDS.

    An empty split is skipped, and one whose name TFDS reads as something else is renamed. Either would keep TFDS from
    loading them all.
    """
    taken = {"all", *manifest.splits}
    for name, split in manifest.splits.items():
        alias = name.replace(".", "_")
        while (alias != name or alias == "all") and alias in taken:
            alias += "_"
        taken.add(alias)
        if split.records:
            yield {
                "name": alias,
                "filepathTemplate": _TEMPLATE if alias == name else _TEMPLATE.replace("{SPLIT}", name),
                "numBytes": str(sum(shard.bytes for shard in split.shards)),
                "shardLengths": [str(shard.records) for shard in split.shards],
            }


def _tensor(feature: FeatureInfo) -> dict[str, Any]:
    dtype: str = "string" if feature.type == "bytes" else feature.type
    shape, encoding = feature.shape, "none"
    if feature.raw or feature.quantize:
        # TFDS can fill no missing byte string with numbers, and TensorFlow unpacks no uint32. Those stay bytes.
        if feature.optional or feature.raw == "uint32":
            shape = []
        else:
            dtype, encoding = feature.raw or "uint8", "bytes"
    tensor = {
        "dtype": dtype,
        "shape": {"dimensions": [str(size) for size in shape]},
        "encoding": encoding,
        # A list of any length needs no default: where it is missing, it reads as empty.
        "optional": feature.optional and -1 not in shape,
    }
    return {"pythonClassName": f"{_FEATURES}.tensor_feature.Tensor", "tensor": tensor}
