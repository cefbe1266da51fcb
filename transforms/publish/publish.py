"""The graph's last step checks the build, writes the version's description, and makes it current."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from recordmill.schemas.errors import CheckError, RecordmillError
from recordmill.schemas.fitted import FITTED, Fitted
from recordmill.schemas.manifest import (
    FeatureInfo,
    InputInfo,
    Manifest,
    RowCounts,
    RowSampleInfo,
    Shard,
    SplitInfo,
    release,
)
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.balance import check_passes
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.dataset.baseline import Baseline
from recordmill.transforms.dataset.comparison import Snapshot, check_skew, problems_against
from recordmill.transforms.dataset.finished_parts import FINISHED, finished_files
from recordmill.transforms.dataset.flushing import flush_version
from recordmill.transforms.dataset.problems import refuse
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.dataset.watching import Watched
from recordmill.transforms.incremental.jobs import PartListing
from recordmill.transforms.incremental.layout import Layout
from recordmill.transforms.incremental.outcomes import Outcome
from recordmill.transforms.output import dropped, rejects
from recordmill.transforms.output.sharding import ShardId, files_with_shards
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.plan.repeats import Repeats, repeats_of_notes
from recordmill.transforms.plan.split_identity import SplitIdentity
from recordmill.transforms.plan.stored import recipe_files, with_values
from recordmill.transforms.publish import checks, labels, splits
from recordmill.transforms.publish.descriptions import describe_version, json_bytes
from recordmill.transforms.publish.new_parts import check_new_drift, part_warnings
from recordmill.transforms.publish.sample_file import ROW_SAMPLE, sample_bytes
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.runtime.monitor import monitor_of
from recordmill.transforms.stats.collector import Key, assemble, row_samples
from recordmill.transforms.steps.vocabularies import analysis_name
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class Publication:
    """This is what is known about a version before its build runs. It travels in the graph, as the plan need not."""

    spec: Spec
    destination: Destination
    fingerprint: str
    stages: list[list[Stage]]
    """The stages of each pass."""
    listed_stages: Sequence[Stage]
    features: dict[str, FeatureInfo]
    repeats: Mapping[str, Repeats]
    split_identity: SplitIdentity
    inputs: list[InputInfo]
    shard_inputs: list[list[str]]
    """For `shards: per_file`, the input of each shard of each split."""
    watched: Watched
    fitted: Fitted
    """All of `fitted.json` but the values, which come in the order of `analyses`."""
    analyses: Sequence[str]
    code: Mapping[str, bytes]
    parts: PartListing | None = None
    """Only an incremental build has this."""

    @classmethod
    def of(cls, plan: Plan, destination: Destination, fingerprint: str) -> "Publication":
        fitted, code = recipe_files(plan.spec, plan.last_pass.source)
        return cls(
            fitted=fitted,
            analyses=list(plan.analyses),
            code=code,
            spec=plan.spec,
            destination=destination,
            fingerprint=fingerprint,
            stages=[each.stages for each in plan.passes],
            listed_stages=plan.last_pass.listed_stages,
            features=plan.features,
            repeats=repeats_of_notes(plan.last_pass.steps),
            split_identity=plan.split_identity,
            inputs=plan.inputs.described(),
            shard_inputs=[
                [file.name.encode(errors="replace").decode() for file in files]
                for files in files_with_shards(plan.spec, plan.inputs.files)
            ],
            watched=plan.inputs.watched(),
        )


@dataclass(frozen=True)
class Results:
    """This is what the graph found."""

    statistics: Sequence[tuple[Key, dict[str, Any]]]
    counts: Sequence[tuple[int, Counts]]
    """The counts of each bundle, with the index of its pass."""
    artifacts: Sequence[tuple[str, Any]]
    """What saving each finished artifact returned, by the name of its analysis."""
    shards: Sequence[tuple[ShardId, Shard]] = ()
    rejected_files: Sequence[str] = ()
    """With them come the files of dropped rows."""
    outcomes: Sequence[Outcome] = ()
    """An incremental build gives these in place of shards and rejected files."""


def publish(publication: Publication, results: Results) -> str:
    """Publish a version, and return its folder. The manifest is written last, and `CURRENT` once all is flushed.

    This may run again at any time, even alongside itself, and then changes nothing.
    """
    destination, folder = publication.destination, publication.destination.folder
    work = storage.join(folder, versions.WORK)
    current = versions.current_version(destination.dataset)
    if leases.is_released(folder):
        storage.remove(work)
        _remove_finished_parts(publication)
        return folder
    if refusal := _earlier_refusal(folder):
        _refuse(folder, refusal)
    versions.check_turn(destination, current)
    leases.renew(folder)
    if not leases.has_manifest(folder):
        _complete(publication, results)
        # Whoever gives a build up revokes its lease and then looks for a manifest, so one of us sees the other.
        leases.renew(folder)
    storage.remove(work)
    if leases.read(folder):
        flush_version(folder)
        monitor_of(destination.version).check()
        if destination.parent:
            leases.release(storage.join(destination.dataset, destination.parent))
        versions.make_current(destination)
        leases.release(folder)
        _remove_finished_parts(publication)
    return folder


def _remove_finished_parts(publication: Publication) -> None:
    """These wait until the version is current, so that the next build can adopt them if it never becomes so."""
    if publication.parts:
        storage.remove(storage.join(publication.destination.folder, FINISHED))


def _complete(publication: Publication, results: Results) -> None:
    spec, folder = publication.spec, publication.destination.folder
    publication.watched.check(folder)
    passes = [
        (stages, Counts.total(counts for index, counts in results.counts if index == number))
        for number, stages in enumerate(publication.stages)
    ]
    counts = passes[-1][1]
    layout = publication.parts and Layout(spec, folder, publication.parts, results.outcomes, len(passes))
    if layout:
        layout.link_rejects()
        results = replace(results, shards=layout.shards, rejected_files=layout.rejected_files)
    manifest = _manifest(publication, results, counts)
    if layout:
        manifest = manifest.model_copy(update={"parts": layout.parts, "removed_parts": layout.listing.removed})
    statistics = assemble(spec, publication.repeats, results.statistics, thinned=counts.thinned_notes)
    if not counts.stopped_early:
        check_passes(passes)
        checks.check_records(manifest, statistics)
    version, described = Snapshot(folder, manifest, statistics), dict(results.statistics)
    samples, new_labels = row_samples(spec, described), []
    try:
        checks.check_rows(manifest, spec.checks, folder, stopped_early=counts.stopped_early)
        splits.check_empty_splits(spec, manifest)
        splits.check_overlap(spec, samples)
        new_labels = list(labels.new_labels(spec, version, described, counts.respellings))
        for each in new_labels:
            labels.check_spelling(spec, each)
        check_skew(spec, version)
        if old := Baseline.of(publication.destination):
            moved = splits.moved_rows(spec, publication.split_identity, manifest, samples, old)
            refuse(old, [*problems_against(spec, old, version), *moved])
        if layout:
            check_new_drift(spec, publication.destination, manifest, layout)
    except CheckError as error:
        _refuse(folder, _earlier_refusal(folder) or str(error))
    if layout:
        layout.link_the_rest()
    if missing := [path for path in versions.missing_files(manifest, folder) if path != versions.STATISTICS]:
        raise RecordmillError(
            f"{storage.join(folder, missing[0])} was written but is not there, so nothing was published; "
            "every worker must see the same output folder"
        )
    warnings = [*manifest.warnings, *labels.unlearnable_warnings(spec, version, new_labels)]
    fitted = with_values(publication.fitted, publication.analyses, dict(results.artifacts))
    if layout:
        warnings += part_warnings(publication.destination, manifest, layout, fitted.steps)
    manifest = manifest.model_copy(update={"warnings": warnings})
    sample_file = {ROW_SAMPLE: sample_bytes(samples)} if manifest.row_sample else {}
    for name, content in {FITTED: json_bytes(fitted), **publication.code, **sample_file}.items():
        storage.write_once(storage.join(folder, name), content)
    files = describe_version(spec, manifest, statistics, folder) | {versions.MANIFEST: json_bytes(manifest)}
    for name, content in files.items():
        storage.write_once(storage.join(folder, name), content)


def _row_sample(publication: Publication) -> RowSampleInfo | None:
    names, identity = publication.spec.split_names, publication.split_identity
    if len(names) == 1:
        return None
    training = names[publication.spec.training_split]
    return RowSampleInfo(path=ROW_SAMPLE, training_split=training, columns=identity.columns, key=identity.key)


def _earlier_refusal(folder: str) -> str:
    return (storage.read_if_present(storage.join(folder, versions.REFUSAL)) or b"").decode()


def _refuse(folder: str, message: str) -> NoReturn:
    """Keep only the rejects, any finished parts, and the message, which a retry could not work out again."""
    refusal = storage.join(folder, versions.REFUSAL)
    with contextlib.suppress(OSError):
        storage.write_once(refusal, message.encode(errors="backslashreplace"))
    kept, parts = (storage.join(folder, rejects.FOLDER, ""), refusal), finished_files(folder)
    paths = (file.path for file in storage.walk(folder))
    storage.remove_files(path for path in paths if not path.startswith(kept) and path not in parts)
    storage.remove_empty_folders(folder)
    leases.release(folder)
    raise CheckError(message) from None


def _manifest(publication: Publication, results: Results, counts: Counts) -> Manifest:
    spec = publication.spec
    shards: dict[str, list[Shard]] = {name: [] for name in spec.split_names}
    for place, shard in sorted(results.shards, key=lambda pair: pair[0].index):
        inputs = publication.shard_inputs[place.split]
        shards[spec.split_names[place.split]].append(
            shard.model_copy(update={"input": inputs[place.index]}) if inputs and not shard.part else shard
        )
    stages, artifacts = list(map(counts.of, publication.listed_stages)), dict(results.artifacts)
    rejected, filtered = sum(stage.rejected for stage in stages), sum(stage.filtered for stage in stages)
    return Manifest(
        format_version=container_of(spec.output).format_version,
        name=spec.name,
        version=publication.destination.version,
        created=publication.destination.started,
        release=release(),
        fingerprint="" if counts.read_unlisted_files else publication.fingerprint,
        limit=publication.destination.limit,
        parent=publication.destination.parent,
        record_type="example" if spec.feature_lists is None else "sequence_example",
        format=spec.output.format,
        compression=spec.output.compression,
        rows=RowCounts(read=stages[0].rows_in, rejected=rejected, filtered=filtered),
        steps=stages,
        rejected=dict(sorted(counts.reasons.items(), key=lambda reason: (-reason[1], reason[0]))),
        rejected_files=sorted(path for path in results.rejected_files if path.startswith(rejects.FOLDER)),
        dropped_files=sorted(path for path in results.rejected_files if path.startswith(dropped.FOLDER)),
        splits={name: SplitInfo(records=sum(s.records for s in found), shards=found) for name, found in shards.items()},
        features={name: publication.features[name] for name in spec.features},
        feature_lists={name: publication.features[name] for name in spec.feature_lists or {}},
        vocabularies={name: artifacts[analysis_name(name)] for name in sorted(spec.vocabularies)},
        inputs=publication.inputs,
        row_sample=_row_sample(publication),
        warnings=sorted(counts.warnings),
    )
