"""Read the version that a build is compared with. Any of its files may be damaged."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recordmill.schemas.errors import CheckError, SpecError
from recordmill.schemas.loading import make_stored_spec, parse_document, spec_data
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.schemas.urls import without_secret_paths
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.versions import DamagedVersion, Destination
from recordmill.transforms.storage import storage

SPEC = "spec.yaml"


@dataclass(frozen=True)
class Baseline:
    """A version's files, each of which is None if it is missing or damaged."""

    folder: str

    @classmethod
    def of(cls, destination: Destination) -> "Baseline | None":
        """Return the version that was current when a build started, unless there was none or it was a trial."""
        baseline = cls(destination.parent_folder)
        return baseline if destination.parent and not baseline.is_limited else None

    @property
    def is_limited(self) -> bool:
        return self.manifest is not None and self.manifest.limit is not None

    @cached_property
    def manifest(self) -> Manifest | None:
        with contextlib.suppress(DamagedVersion):
            return versions.read_manifest(self.folder)
        return None

    @cached_property
    def statistics(self) -> Statistics | None:
        with contextlib.suppress(DamagedVersion):
            return versions.read_statistics(self.folder)
        return None

    @cached_property
    def settings(self) -> dict[str, Any] | None:
        """The `settings_of` its spec, as if that were built today. One that this release refuses gives None too."""
        path = storage.join(self.folder, SPEC)
        with contextlib.suppress(SpecError):
            document = parse_document(storage.read_if_present(path) or b"", path, self.folder)
            return settings_of(make_stored_spec(*document))
        return None

    def has_spec(self, spec: Spec, *, apart_from: Sequence[str] = ()) -> bool:
        """Return whether a spec counts as unchanged. It does if the stored one cannot be read, so no check is lost."""
        ignored = dict.fromkeys(apart_from)
        return self.settings is None or self.settings | ignored == settings_of(spec) | ignored


def settings_of(spec: Spec) -> dict[str, Any]:
    """Return a spec's data without what a scheduler changes, in a form that can be compared."""
    data = without_secret_paths(spec_data(spec))
    joined = [each for step in data.get("steps", ()) for each in step.values() if isinstance(each, dict)]
    sources = [data.get("source"), *data.get("sources", {}).values(), *(each.get("source") for each in joined)]
    for source in sources:
        if isinstance(source, dict):
            source.pop("path", None)
            source.pop("last", None)
    for options in data.get("vocabularies", {}).values():
        # Recounting for one night must not turn off the next night's checks.
        options["stable"] = bool(options.get("stable"))
    data |= {"name": None, "checks": None, "split names": spec.split_names}
    # Read as text, a NaN equals itself.
    return json.loads(json.dumps(data, default=repr), parse_constant=str)


def check_limit(destination: Destination) -> None:
    """Refuse a trial that would take the place of a full build."""
    if destination.limit is not None and Baseline.of(destination):
        raise CheckError(
            f"--limit would replace the full version {destination.parent} of {destination.dataset} with a trial. "
            "Nothing was published. Give the trial a folder of its own, as in --output trial, or leave out --limit."
        )
