"""Which version a user means. It imports no kernels, so commands that need only the manifest start quickly."""

import difflib
import os
import posixpath

from recordmill.schemas.errors import RecordmillError, SpecError, unknown
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.locating import version_folder
from recordmill.transforms.storage import storage


def find_version(path: str | os.PathLike[str], version: str | None) -> tuple[str, Manifest]:
    """The folder and manifest of a dataset's named or current version, or of the version whose folder `path` is."""
    folder = storage.resolve(os.getcwd(), os.fspath(path))
    if version is not None and not storage.exists(storage.join(folder, versions.MANIFEST)):
        names = [name for name in storage.names_in(folder) if versions.VERSION_NAME.fullmatch(name)]
        if version not in names:
            raise SpecError(unknown("version", version, names)) if names else RecordmillError(_no_dataset(folder))
        folder = storage.join(folder, version)
    elif found := version_folder(folder):
        folder = found
    else:
        raise RecordmillError(_no_dataset(folder))
    manifest = versions.read_manifest(folder)
    if version not in (None, manifest.version):
        raise SpecError(f"a version is chosen within a dataset's folder, but {path} is the version {manifest.version}")
    return folder, manifest


def _no_dataset(folder: str) -> str:
    """Say so, and offer a dataset within the folder or with a similar name."""
    parent, name = posixpath.split(folder)
    near = [storage.join(folder, child) for child in storage.names_in(folder)[:20]]
    near += [storage.join(parent, other) for other in difflib.get_close_matches(name, storage.names_in(parent))]
    found = next((path for path in near if storage.exists(storage.join(path, versions.CURRENT))), None)
    cause = f"it has no {versions.CURRENT} file" if storage.exists(folder) else "nothing has that name"
    return f"there is no dataset at {folder}: {cause}" + (f"; did you mean {found}?" if found else "")
