"""`fitted_from` names the version that lends a build its vocabularies and fitted values. It is found here."""

import hashlib
from dataclasses import dataclass

from recordmill.schemas.errors import SpecError
from recordmill.schemas.fitted import FITTED, Fitted
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.locating import version_folder
from recordmill.transforms.storage import storage

CURRENT = "current"
"""As `fitted_from`, this means the current version of the dataset that is being built."""


@dataclass(frozen=True)
class Lender:
    folder: str
    digest: str | None
    """A hash of all that it lends. The current version has none, since a build that borrows from it changes nothing."""


def find_lender(spec: Spec, dataset: str | None) -> Lender | None:
    """Return the version to borrow from, or None if the build fits its own values."""
    if spec.fitted_from is None:
        return None
    if spec.fitted_from == CURRENT:
        version = dataset and versions.current_version(dataset)
        return Lender(storage.join(dataset, version), None) if dataset and version else None
    named = storage.resolve(spec.origin.folder, spec.fitted_from)
    if (folder := version_folder(named)) is None:
        raise SpecError(f"there is no dataset or version at {named}", ("fitted_from",))
    return Lender(folder, _digest(folder))


def read_fitted(folder: str) -> Fitted:
    """Return a version's `fitted.json`. One of release 0.1.0 has none, and nothing that would be in it."""
    path = storage.join(folder, FITTED)
    content = storage.read_if_present(path)
    try:
        return Fitted() if content is None else Fitted.model_validate_json(content)
    except ValueError:
        raise versions.DamagedVersion(f"{path} is damaged") from None


def _digest(folder: str) -> str:
    digest = hashlib.sha256()
    for values in read_fitted(folder).steps:
        digest.update(values.model_dump_json().encode())
    for name in ("vocabularies", "analyses"):
        for file in storage.walk(storage.join(folder, name)):
            if not file.path.endswith(".parquet"):  # The text file beside it has the same tokens.
                digest.update(storage.read_bytes(file.path))
    return digest.hexdigest()
