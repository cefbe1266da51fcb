"""Checkpoints of an incremental build, and the index of a published version's partitions.

A finished partition is saved at once, so that the next build can reuse it even if this one fails. Its files are
written to a folder of their own under `CHECKPOINTS` and flushed, and only then is its `PassRecord` written. A partition
that has a record is therefore complete. Publishing links the files to their final names.
"""

import hashlib
import posixpath
import uuid
from collections.abc import Collection, Iterator
from typing import TypeVar

from recordmill.schemas.manifest import Stored
from recordmill.schemas.partitions import PartIndex, PassRecord
from recordmill.transforms.dataset.flushing import flush_version
from recordmill.transforms.storage import storage, stores

CHECKPOINTS = "_parts"
"""The folder of an unpublished version that holds its checkpoints."""
PARTITIONS_FOLDER = "parts"
"""The folder of a published version that holds its partitions' states and `INDEX`."""
INDEX = f"{PARTITIONS_FOLDER}/index.json"

_Model = TypeVar("_Model", bound=Stored)


def new_attempt_folder() -> str:
    """Return a unique relative path for a partition's files, since two workers may convert it at once."""
    return posixpath.join(CHECKPOINTS, uuid.uuid4().hex)


def commit(folder: str, attempt: str, record: PassRecord) -> None:
    """Flush the files in the subfolder `attempt` of a version's folder, and then write their record."""
    flush_version(storage.join(folder, attempt))
    storage.write_bytes(record_path(folder, record.key), dump_with_checksum(record))


def checkpointed_records(folder: str, keys: Collection[str] | None = None) -> Iterator[PassRecord]:
    """Yield the checkpointed records of an unpublished version: all of them, or those with one of `keys`."""
    names = storage.names_in(storage.join(folder, CHECKPOINTS))
    found = [name.removesuffix(".json") for name in names if name.endswith(".json")]
    paths = [record_path(folder, key) for key in found if keys is None or key in keys]
    for content in stores.for_each(storage.read_if_present, paths):
        if record := _load_if_intact(PassRecord, content):  # A power cut can leave a record empty.
            yield record


def read_index(folder: str) -> PartIndex:
    """Return the index of a published version's partitions, or an empty one if it is missing or damaged."""
    return _load_if_intact(PartIndex, storage.read_if_present(storage.join(folder, INDEX))) or PartIndex()


def dump_with_checksum(model: Stored) -> bytes:
    """Serialize a model as a JSON object whose first key holds the SHA-256 of the rest."""
    rest = model.model_dump_json().encode()[1:] + b"\n"
    return _checksum_key(rest) + rest


def _load_if_intact(kind: type[_Model], content: bytes | None) -> _Model | None:
    """Parse the output of `dump_with_checksum`. Return None if it is missing or any byte has changed."""
    if not content:
        return None
    key, comma, rest = content.partition(b",")
    if key + comma != _checksum_key(rest):
        return None
    try:
        return kind.model_validate_json(content)
    except ValueError:
        return None


def _checksum_key(rest: bytes) -> bytes:
    return f'{{"sha256":"{hashlib.sha256(rest).hexdigest()}",'.encode()


def checkpoint_files(folder: str) -> set[str]:
    """Return the full paths of an unpublished version's checkpoint files, which are kept if the build fails."""
    paths = set()
    for record in checkpointed_records(folder):
        paths.add(record_path(folder, record.key))
        paths.update(storage.join(folder, path) for path in record.sizes())
    return paths


def record_path(folder: str, key: str) -> str:
    return storage.join(folder, CHECKPOINTS, f"{key}.json")
