"""A source's wildcards must not pick up what a build wrote, or each build would feed on the last."""

import functools
import os
import re
from collections.abc import Sequence

from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.storage import FileInfo

_OWN_NAME = re.compile(
    rf"/(?P<version>{versions.VERSION_NAME.pattern})(?:/|{re.escape(leases.SUFFIX)}$)"
    rf"|/(?:{versions.CURRENT}|{versions.ROLLBACKS})$"
)
_SHARD = re.compile(r"[^/]+\.(tf|array_)record-\d{5}-of-\d{5}(\.gz)?")


def without_outputs(files: Sequence[FileInfo], pattern: str, dataset: str | None) -> list[FileInfo]:
    """Return the files that a pattern matched, less those that builds wrote and that the pattern does not spell out.

    No file of `dataset`, the folder being built, is kept. Another dataset's shards are kept. Its other files are kept
    only if the pattern matches nothing else, since then they are what it means.
    """
    real_path = functools.cache(lambda path: path if storage.is_remote(path) else os.path.realpath(path))
    is_dataset = functools.cache(_is_dataset)
    inputs, descriptions = [], []
    for file in files:
        found = _OWN_NAME.search(file.path)
        if found is None or file.path == pattern or (found["version"] and found["version"] in pattern):
            inputs.append(file)
        elif dataset is not None and real_path(file.path[: found.start()]) == real_path(dataset):
            continue
        elif _SHARD.fullmatch(file.path, found.end()) or not is_dataset(file.path[: found.start()]):
            inputs.append(file)
        else:
            descriptions.append(file)
    return inputs or descriptions


def _is_dataset(folder: str) -> bool:
    """Return whether a folder has a current version. Names alone would mistake a user's files for a dataset's."""
    pointer = storage.info(storage.join(folder, versions.CURRENT))
    if pointer is None or pointer.size > 100:
        return False
    return (
        versions.VERSION_NAME.fullmatch(storage.read_bytes(pointer.path).decode(errors="replace").strip()) is not None
    )
