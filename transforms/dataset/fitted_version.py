"""Finding the version that `fitted_from` names, whose vocabularies and fitted values a build reuses."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from recordmill.schemas.errors import SpecError
from recordmill.schemas.fitted import FITTED, Fitted
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.baseline import SPEC, Baseline
from recordmill.transforms.storage import storage

CURRENT = "current"
"""The value of `fitted_from` that means the current version of the dataset being built."""
REFIT = "fit afresh by building once without `fitted_from`, as with --set fitted_from=null"
"""The advice that ends errors about `fitted_from`."""


@dataclass(frozen=True)
class FittedVersion:
    """The version that `fitted_from` names."""

    folder: str
    digest: str | None
    """A hash of its fitted values and vocabularies, for the build's fingerprint.

    It is None for `fitted_from: current`, or else every new version would make the next build look out of date.
    """


def find_fitted_version(spec: Spec, dataset: str | None) -> FittedVersion | None:
    """Return the version whose fitted values the build reuses, or None if it fits its own.

    Args:
        spec: The spec of the build.
        dataset: The output folder, if there is one. It is needed only for `fitted_from: current`.
    """
    if spec.fitted_from is None:
        return None
    if spec.fitted_from == CURRENT:
        folder = _current_full_version(dataset) if dataset else None
    else:
        folder = _named_full_version(storage.resolve(spec.origin.folder, spec.fitted_from))
    if folder is None:
        return None
    with explain_unreadable_version(folder):
        spec_path = storage.join(folder, SPEC)
        if versions.is_blank(storage.read_if_present(spec_path) or b""):
            raise versions.DamagedVersion(f"{spec_path} is missing or damaged")
        read_fitted(folder)  # Fail now if it is damaged.
        return FittedVersion(folder, None if spec.fitted_from == CURRENT else _digest(folder))


def _current_full_version(dataset: str) -> str | None:
    """Return the folder of the current version, or None if there is none or it is a trial."""
    version = versions.current_version(dataset)
    if version is None:
        return None
    folder = storage.join(dataset, version)
    return None if Baseline(folder).is_trial else folder


def _named_full_version(path: str) -> str:
    """Return the folder of the version that a path names. Raise `SpecError` if there is none or it is a trial."""
    folder = versions.version_folder(path)
    if folder is None:
        raise SpecError(f"there is no dataset or version at {path}", ("fitted_from",))
    if Baseline(folder).is_trial:
        message = f"{folder} is a trial, fitted on the rows within its --limit; build it without --limit first"
        raise SpecError(message, ("fitted_from",))
    return folder


@contextlib.contextmanager
def explain_unreadable_version(folder: str) -> Iterator[None]:
    """Turn a failure to read the `fitted_from` version's files into an error that says how to recover."""
    try:
        yield
    except (versions.DamagedVersion, FileNotFoundError, ValueError, KeyError) as error:
        cause = error if isinstance(error, versions.DamagedVersion) else f"a file of {folder} is missing or damaged"
        raise versions.DamagedVersion(f"{cause}, so `fitted_from` cannot use it; restore it, or {REFIT}") from None


def read_fitted(folder: str) -> Fitted:
    """Return a version's `fitted.json`. Release 0.1.0 had no fitted steps and wrote none, which reads as empty."""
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
