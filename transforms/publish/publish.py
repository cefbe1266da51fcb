"""The graph's last step: check the build, write the version's description, and make it current."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.errors import CheckError, RecordmillError
from recordmill.schemas.manifest import (
    FORMAT_VERSION,
    FeatureInfo,
    InputInfo,
    Manifest,
    Shard,
    SplitInfo,
    VocabularyInfo,
    release,
)
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import STOPPED_EARLY, Tally
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.dataset.comparison import Snapshot, check_against_current
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.dataset.watching import Watched
from recordmill.transforms.publish import checks
from recordmill.transforms.publish.descriptions import describe_version, json_bytes
from recordmill.transforms.stats.collector import Key, assemble
from recordmill.transforms.storage import storage
from recordmill.transforms.write import rejects
from recordmill.transforms.write.sharding import ShardId


@dataclass(frozen=True)
class Publication:
    """What is known about a version before its build runs."""

    spec: Spec
    destination: Destination
    fingerprint: str
    stages: list[str]
    features: dict[str, FeatureInfo]
    inputs: list[InputInfo]
    shard_inputs: list[list[str]]
    """For `shards: per_file`, the input of each shard of each split."""
    watched: Watched


@dataclass(frozen=True)
class Results:
    """What the graph found."""

    shards: Sequence[tuple[ShardId, Shard]]
    statistics: Sequence[tuple[Key, dict[str, Any]]]
    tally: Tally
    rejected_files: Sequence[str]
    vocabularies: Sequence[tuple[str, VocabularyInfo]]


def publish(publication: Publication, results: Results) -> str:
    """Returns the version's folder. The manifest is written last, and `CURRENT` after it.

    This may run again at any time, even alongside itself, and then changes nothing.
    """
    destination, folder = publication.destination, publication.destination.folder
    storage.remove(storage.join(folder, versions.WORK))
    current = versions.current_version(destination.dataset)
    if leases.is_released(folder):
        return folder
    versions.check_turn(destination, current)
    leases.renew(folder)
    if not leases.has_manifest(folder):
        _complete(publication, results)
        # Whoever gives a build up revokes its lease and then looks for a manifest, so one of us sees the other.
        leases.renew(folder)
    if leases.read(folder):
        if destination.parent:
            leases.release(storage.join(destination.dataset, destination.parent))
        versions.make_current(destination)
        leases.release(folder)
    return folder


def _complete(publication: Publication, results: Results) -> None:
    spec, folder = publication.spec, publication.destination.folder
    publication.watched.check()
    manifest, statistics = _manifest(publication, results), assemble(spec, results.statistics)
    checks.check_consistency(manifest, statistics)
    try:
        checks.check_rows(manifest, spec.checks, folder, stopped_early=results.tally[STOPPED_EARLY] > 0)
        check_against_current(spec, publication.destination, Snapshot(folder, manifest, statistics))
    except CheckError:
        _keep_only_rejects(folder)
        raise
    if missing := [path for path in versions.missing_files(manifest, folder) if path != versions.STATISTICS]:
        raise RecordmillError(
            f"{storage.join(folder, missing[0])} was written but is not there, so nothing was published; "
            "every worker must see the same output folder"
        )
    files = describe_version(spec, manifest, statistics, folder) | {versions.MANIFEST: json_bytes(manifest)}
    for name, content in files.items():
        storage.write_once(storage.join(folder, name), content)


def _keep_only_rejects(folder: str) -> None:
    rejected = storage.join(folder, rejects.FOLDER, "")
    storage.remove_files(file.path for file in storage.walk(folder) if not file.path.startswith(rejected))
    storage.remove_empty_folders(folder)
    leases.release(folder)


def _manifest(publication: Publication, results: Results) -> Manifest:
    spec = publication.spec
    shards: dict[str, list[Shard]] = {name: [] for name in spec.split_names}
    for place, shard in sorted(results.shards, key=lambda pair: pair[0].index):
        inputs = publication.shard_inputs[place.split]
        shards[spec.split_names[place.split]].append(
            shard.model_copy(update={"input": inputs[place.index]}) if inputs else shard
        )
    stages = checks.stage_counts(results.tally, publication.stages)
    return Manifest(
        format_version=FORMAT_VERSION,
        name=spec.name,
        version=publication.destination.version,
        created=publication.destination.started,
        release=release(),
        fingerprint=publication.fingerprint,
        parent=publication.destination.parent,
        record_type="example" if spec.feature_lists is None else "sequence_example",
        compression=spec.output.compression,
        rows=checks.row_counts(stages),
        steps=stages,
        rejected=checks.reason_counts(results.tally),
        rejected_files=sorted(results.rejected_files),
        splits={name: SplitInfo(records=sum(s.records for s in found), shards=found) for name, found in shards.items()},
        features={name: publication.features[name] for name in spec.features},
        feature_lists={name: publication.features[name] for name in spec.feature_lists or {}},
        vocabularies=dict(sorted(results.vocabularies, key=lambda pair: pair[0])),
        inputs=publication.inputs,
    )
