"""An incremental build keeps each part as soon as it is finished, so that the next build can adopt it.

The part's files go into a folder of their own below `FINISHED`, and are flushed. Only then is its record written beside
that folder, so a part that has a record is whole. Publishing links the files to their final names.
"""

import contextlib
import hashlib
import uuid
from collections.abc import Collection, Iterator
from typing import TypeVar

from recordmill.schemas.manifest import Stored
from recordmill.schemas.parts import PartIndex, PassRecord
from recordmill.transforms.dataset.flushing import flush_version
from recordmill.transforms.storage import storage, stores

FINISHED = "_parts"
"""In the folder of a version that is not yet published: the results of the parts that it has converted."""
KEPT = "parts"
"""In the folder of a published version: the states of all its parts, and `INDEX`."""
INDEX = f"{KEPT}/index.json"

_Model = TypeVar("_Model", bound=Stored)


def new_attempt() -> str:
    """Return the relative path of a folder for one part's files. Two workers may convert the same part at once."""
    return f"{FINISHED}/{uuid.uuid4().hex}"


def commit(folder: str, attempt: str, record: PassRecord) -> None:
    flush_version(storage.join(folder, attempt))
    storage.write_bytes(record_path(folder, record.key), with_checksum(record))


def finished_records(folder: str, keys: Collection[str] | None = None) -> Iterator[PassRecord]:
    """Yield the records of an unpublished version, or those of them that have one of `keys`."""
    names = storage.names_in(storage.join(folder, FINISHED))
    found = [name.removesuffix(".json") for name in names if name.endswith(".json")]
    paths = [record_path(folder, key) for key in found if keys is None or key in keys]
    for content in stores.for_each(storage.read_if_present, paths):
        if record := _checked(PassRecord, content):  # A power cut can leave a record empty.
            yield record


def read_index(folder: str) -> PartIndex:
    """Return the index of a published version's parts. It is empty if there is none, or if it is damaged."""
    return _checked(PartIndex, storage.read_if_present(storage.join(folder, INDEX))) or PartIndex()


def with_checksum(model: Stored) -> bytes:
    """Return a model as a JSON object whose first key holds a hash of all that follows."""
    rest = model.model_dump_json().encode()[1:] + b"\n"
    return _checksum_key(rest) + rest


def _checked(kind: type[_Model], content: bytes | None) -> _Model | None:
    """Return the model that `with_checksum` wrote, or None if any byte has changed."""
    key, comma, rest = (content or b"").partition(b",")
    with contextlib.suppress(ValueError):
        return kind.model_validate_json(content) if content and key + comma == _checksum_key(rest) else None
    return None


def _checksum_key(rest: bytes) -> bytes:
    return f'{{"sha256":"{hashlib.sha256(rest).hexdigest()}",'.encode()


def finished_files(folder: str) -> set[str]:
    """Return the full paths of the files of an unpublished version's finished parts, which outlive a failure."""
    paths = set()
    for record in finished_records(folder):
        paths.add(record_path(folder, record.key))
        paths.update(storage.join(folder, path) for path in record.sizes())
    return paths


def record_path(folder: str, key: str) -> str:
    return storage.join(folder, FINISHED, f"{key}.json")
