"""The graph's last step: check the build, write the version's description, and make it current."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from recordmill.schemas.errors import CheckError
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
from recordmill.transforms import storage, versions
from recordmill.transforms.ledger import STOPPED_EARLY, Tally
from recordmill.transforms.stats.collector import Key, assemble
from recordmill.transforms.versions import Destination
from recordmill.transforms.write import accounts
from recordmill.transforms.write.descriptions import describe_version, json_bytes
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


@dataclass(frozen=True)
class Results:
    """What the graph found."""

    shards: Sequence[tuple[ShardId, Shard]]
    statistics: Sequence[tuple[Key, dict[str, Any]]]
    tally: Tally
    rejected_files: Sequence[str]
    vocabularies: Sequence[tuple[str, VocabularyInfo]]


def publish(publication: Publication, results: Results) -> str:
    """Returns the version's folder. The manifest is written last, and `CURRENT` after it."""
    spec, folder = publication.spec, publication.destination.folder
    storage.remove(storage.join(folder, versions.WORK))
    manifest, statistics = _manifest(publication, results), assemble(spec, results.statistics)
    accounts.check_consistency(manifest, statistics)
    try:
        accounts.check_rows(manifest, spec.checks, folder, stopped_early=results.tally[STOPPED_EARLY] > 0)
    except CheckError:
        for _, shard in results.shards:
            storage.remove(storage.join(folder, shard.path))
        raise
    for name, content in describe_version(spec, manifest, statistics, folder).items():
        storage.write_bytes(storage.join(folder, name), content)
    storage.write_bytes(storage.join(folder, versions.MANIFEST), json_bytes(manifest))
    versions.make_current(publication.destination)
    return folder


def _manifest(publication: Publication, results: Results) -> Manifest:
    spec = publication.spec
    shards: dict[str, list[Shard]] = {name: [] for name in spec.split_names}
    for place, shard in sorted(results.shards, key=lambda pair: pair[0].index):
        inputs = publication.shard_inputs[place.split]
        shards[spec.split_names[place.split]].append(
            shard.model_copy(update={"input": inputs[place.index]}) if inputs else shard
        )
    stages = accounts.stage_counts(results.tally, publication.stages)
    return Manifest(
        format_version=FORMAT_VERSION,
        name=spec.name,
        version=publication.destination.version,
        created=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        release=release(),
        fingerprint=publication.fingerprint,
        parent=publication.destination.parent,
        record_type="example" if spec.feature_lists is None else "sequence_example",
        compression=spec.output.compression,
        rows=accounts.row_counts(stages),
        steps=stages,
        rejected=accounts.reason_counts(results.tally),
        rejected_files=sorted(results.rejected_files),
        splits={name: SplitInfo(records=sum(s.records for s in found), shards=found) for name, found in shards.items()},
        features={name: publication.features[name] for name in spec.features},
        feature_lists={name: publication.features[name] for name in spec.feature_lists or {}},
        vocabularies=dict(sorted(results.vocabularies, key=lambda pair: pair[0])),
        inputs=publication.inputs,
    )
