"""A dataset's folder: its versions, their manifests, and the `CURRENT` pointer."""

import fcntl
import json
import os
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import ValidationError

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import FORMAT_VERSION, Manifest
from recordmill.schemas.statistics import Statistics
from recordmill.transforms import storage

CURRENT, MANIFEST, STATISTICS = "CURRENT", "manifest.json", "statistics.json"
WORK = "_work"
"""In a version's folder: what a running build needs and a published one does not."""
VERSION_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")


@dataclass(frozen=True)
class Destination:
    """The version that a build writes."""

    dataset: str
    version: str
    parent: str | None
    """What `CURRENT` named when the build started."""

    @classmethod
    def new(cls, dataset: str) -> "Destination":
        """Names sort by the time at which the build started."""
        return cls(dataset, f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}", current_version(dataset))

    @property
    def folder(self) -> str:
        return storage.join(self.dataset, self.version)


def current_version(dataset: str) -> str | None:
    path = storage.join(dataset, CURRENT)
    try:
        version = storage.read_bytes(path).decode(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not VERSION_NAME.fullmatch(version):
        raise RecordmillError(f"{path} does not hold a version's name")
    return version


def read_manifest(folder: str) -> Manifest:
    """The manifest in a version's folder."""
    path = storage.join(folder, MANIFEST)
    try:
        data = json.loads(storage.read_bytes(path))
        if data["format_version"] > FORMAT_VERSION:
            raise RecordmillError(
                f"{folder} has format version {data['format_version']}; upgrade recordmill to read it"
            )
        return Manifest.model_validate(data)
    except FileNotFoundError:
        raise RecordmillError(f"{folder} is not a published version: it has no {MANIFEST}") from None
    except (ValidationError, ValueError, KeyError, TypeError):
        raise RecordmillError(f"{path} is damaged") from None


def read_statistics(folder: str) -> Statistics:
    path = storage.join(folder, STATISTICS)
    try:
        return Statistics.model_validate_json(storage.read_bytes(path))
    except (FileNotFoundError, ValidationError):
        raise RecordmillError(f"{path} is missing or damaged") from None


def make_current(destination: Destination) -> None:
    """Point `CURRENT` at a version, unless another has been published since its build started."""
    lock = os.open(destination.dataset, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = current_version(destination.dataset)
        if found not in (destination.parent, destination.version):
            raise RecordmillError(f"another build published {found} while this one ran, so this one was not published")
        storage.write_bytes(storage.join(destination.dataset, CURRENT), f"{destination.version}\n".encode())
    finally:
        os.close(lock)
