"""A ruined day would hide in the statistics of a month, so each new or changed part is also judged by itself."""

from collections.abc import Iterator, Sequence

from recordmill.schemas.fitted import FittedValues
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.comparison import Snapshot, check_new_parts
from recordmill.transforms.dataset.lending import read_fitted
from recordmill.transforms.dataset.part_changes import some_names
from recordmill.transforms.dataset.versions import DamagedVersion, Destination
from recordmill.transforms.incremental.causes import refit_warnings
from recordmill.transforms.incremental.layout import Layout


def check_new_drift(spec: Spec, destination: Destination, manifest: Manifest, layout: Layout) -> None:
    parts = {
        part.name: Snapshot(destination.folder, manifest, outcome.statistics)
        for part, outcome in zip(manifest.parts or (), layout.last_outcomes, strict=True)
        if outcome.statistics and part.records
    }
    if parts:
        check_new_parts(spec, destination, parts)


def part_warnings(
    destination: Destination, manifest: Manifest, layout: Layout, fitted: Sequence[FittedValues]
) -> Iterator[str]:
    try:
        old = read_fitted(destination.parent_folder).steps if destination.parent else []
    except DamagedVersion:
        old = []
    yield from refit_warnings(layout.listing, layout.last_outcomes, old, fitted)
    empty = [part.name for part in manifest.parts or () if part.change != "unchanged" and not part.records]
    if empty:
        yield f"these new or changed parts gave no record: {some_names(empty)}"
