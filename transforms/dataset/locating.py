"""A folder that a user names may be a dataset's or a version's."""

from recordmill.transforms.dataset import versions
from recordmill.transforms.storage import storage


def version_folder(folder: str) -> str | None:
    """Return the folder of a dataset's current version, the folder itself if it is a version's, or else None."""
    if current := versions.current_version(folder):
        return storage.join(folder, current)
    return folder if storage.exists(storage.join(folder, versions.MANIFEST)) else None
