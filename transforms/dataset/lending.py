"""`fitted_from` names the version that lends a build its vocabularies and fitted values. It is found here."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from recordmill.schemas.errors import SpecError
from recordmill.schemas.fitted import FITTED, Fitted
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.baseline import SPEC, Baseline
from recordmill.transforms.dataset.locating import version_folder
from recordmill.transforms.storage import storage

CURRENT = "current"
"""As `fitted_from`, this means the current version of the dataset that is being built."""
REFIT = "fit afresh by building once without `fitted_from`, as with --set fitted_from=null"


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
        if not (dataset and version) or Baseline(folder := storage.join(dataset, version)).is_limited:
            return None
    else:
        named = storage.resolve(spec.origin.folder, spec.fitted_from)
        if (found := version_folder(named)) is None:
            raise SpecError(f"there is no dataset or version at {named}", ("fitted_from",))
        if Baseline(folder := found).is_limited:
            message = f"{folder} is a trial, fitted on the rows within its --limit; build it without --limit first"
            raise SpecError(message, ("fitted_from",))
    with reading_lender(folder):
        if versions.is_blank(storage.read_if_present(path := storage.join(folder, SPEC)) or b""):
            raise versions.DamagedVersion(f"{path} is missing or damaged")
        read_fitted(folder)
        return Lender(folder, None if spec.fitted_from == CURRENT else _digest(folder))


@contextlib.contextmanager
def reading_lender(folder: str) -> Iterator[None]:
    """Turn a failure to read the files that a version lends into an error that says how to go on."""
    try:
        yield
    except (versions.DamagedVersion, FileNotFoundError, ValueError, KeyError) as error:
        cause = error if isinstance(error, versions.DamagedVersion) else f"a file of {folder} is missing or damaged"
        raise versions.DamagedVersion(f"{cause}, so `fitted_from` cannot use it; restore it, or {REFIT}") from None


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
