"""A Delta table keeps the Parquet files of its earlier versions, so a glob over them is not the table."""

import contextlib
import posixpath
from collections.abc import Iterable

from recordmill.schemas.errors import InputError, RecordmillError
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.archives import members

_LOG = "_delta_log"


def refuse_delta_tables(paths: Iterable[str]) -> None:
    """Stop if some of the files that a glob found lie in a Delta table."""
    for root in sorted({root for folder in set(map(posixpath.dirname, paths)) for root in _possible_roots(folder)}):
        if _has_log(root):
            raise InputError(
                f"{root} is a Delta table, whose Parquet files also hold the rows that were deleted or updated; "
                "export the table to Parquet in another folder, and give that as `path`"
            )


def _possible_roots(folder: str) -> list[str]:
    """Return where the table would be. Its files lie in partition folders, or one folder down under random prefixes."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    name = posixpath.basename(folder)
    return [folder, posixpath.dirname(folder)] if len(name) == 2 or name == "_change_data" else [folder]


def _has_log(folder: str) -> bool:
    log = storage.join(folder, _LOG)
    if member := members.split(log):
        return any(
            f"/{name}".startswith((f"/{member[1]}/", f"/./{member[1]}/")) for name in members.names_in(member[0])
        )
    with contextlib.suppress(OSError, RecordmillError):  # Reading a partition needs no access to the folders above it.
        return storage.exists(log)
    return False
