"""Publishing: check the build, write the version's metadata files, and move `CURRENT`."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pydantic import BaseModel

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
from recordmill.schemas.parser import spec_data
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.schemas.urls import without_secret_paths
from recordmill.schemas.yaml_file import dump_yaml
from recordmill.transforms.accounting.balance import check_passes
from recordmill.transforms.accounting.counts import Counts, Stage
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.dataset.baseline import SPEC, Baseline, raise_problems
from recordmill.transforms.dataset.checkpoints import CHECKPOINTS, checkpoint_files
from recordmill.transforms.dataset.comparison import Snapshot, baseline_problems, check_partition_drift, check_skew
from recordmill.transforms.dataset.flushing import flush_version
from recordmill.transforms.dataset.id_checks import moved_id_warnings
from recordmill.transforms.dataset.input_files import InputSnapshot
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.incremental.causes import partition_warnings
from recordmill.transforms.incremental.jobs import PartitionListing
from recordmill.transforms.incremental.layout import VersionLayout
from recordmill.transforms.incremental.outcomes import JobOutcome
from recordmill.transforms.output import dropped, rejects
from recordmill.transforms.output.shard_plan import ShardId, files_with_shards
from recordmill.transforms.plan.passes import Repeats
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.plan.split_identity import SplitIdentity
from recordmill.transforms.plan.stored import add_fitted_values, recipe_files
from recordmill.transforms.publish import erasure_checks, label_checks, row_checks, split_checks
from recordmill.transforms.publish.tf_metadata import schema_text, statistics_files
from recordmill.transforms.publish.tfds import tfds_files
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.report.page import REPORT, render_report
from recordmill.transforms.runtime.monitor import get_monitor
from recordmill.transforms.stats.collector import SummaryKey, build_statistics, row_samples
from recordmill.transforms.stats.row_sample import RowSample
from recordmill.transforms.steps.base.analysis import vocabulary_analysis
from recordmill.transforms.storage import storage
from recordmill.transforms.text.forgetting import Forgotten, forgotten_by_vocabulary


@dataclass(frozen=True)
class Publication:
    """What is known about a version before its build runs. It is sent to the workers in place of the larger plan."""

    spec: Spec
    destination: Destination
    fingerprint: str
    stages: list[list[Stage]]
    """The stages of each pass."""
    listed_stages: Sequence[Stage]
    """The stages that the manifest lists."""
    features: dict[str, FeatureInfo]
    repeats: Mapping[str, Repeats]
    split_identity: SplitIdentity
    inputs: list[InputInfo]
    shard_inputs: list[list[str]]
    """For `shards: per_file`, the input of each shard of each split."""
    input_snapshot: InputSnapshot
    fitted: Fitted
    """The content of `fitted.json` without its values, which are added in the order of `analyses`."""
    analyses: Sequence[str]
    code: Mapping[str, bytes]
    """The user's code files to store with the version, by relative path."""
    forgotten: Mapping[str, Forgotten]
    """The tokens that each vocabulary forgets."""
    parts: PartitionListing | None = None
    """The partitions of an incremental build, or else None."""

    @classmethod
    def of(cls, plan: Plan, destination: Destination, fingerprint: str) -> "Publication":
        fitted, code = recipe_files(plan.spec, plan.graph, plan.last_pass.source, plan.history_types)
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
            repeats=plan.last_pass.repeats,
            split_identity=plan.split_identity,
            inputs=plan.inputs.describe_files(),
            shard_inputs=[
                [file.name.encode(errors="replace").decode() for file in files]
                for files in files_with_shards(plan.spec, plan.inputs.files)
            ],
            input_snapshot=plan.inputs.input_snapshot(),
            forgotten=forgotten_by_vocabulary(plan.spec),
        )


@dataclass(frozen=True)
class Results:
    """The outputs of a build's earlier phases."""

    statistics: Sequence[tuple[SummaryKey, dict[str, Any]]]
    counts: Sequence[tuple[int, Counts]]
    """The counts of each bundle, with the index of its pass."""
    artifacts: Sequence[tuple[str, Any]]
    """What saving each finished artifact returned, by the name of its analysis."""
    shards: Sequence[tuple[ShardId, Shard]] = ()
    rejected_files: Sequence[str] = ()
    """The relative paths of the files of rejected and of dropped rows."""
    outcomes: Sequence[JobOutcome] = ()
    """The job outcomes of an incremental build, which replace `shards` and `rejected_files`."""


def publish(publication: Publication, results: Results) -> str:
    """Publish a version, and return its folder.

    The manifest is the last file written, and `CURRENT` moves only after everything is flushed. The function is
    idempotent, so a runner may retry it or run it twice at once.
    """
    destination, folder = publication.destination, publication.destination.folder
    work = storage.join(folder, versions.WORK)
    current = versions.current_version(destination.dataset)
    if leases.is_released(folder):
        storage.remove(work)
        _remove_checkpoints(publication)
        return folder
    if refusal := _stored_refusal(folder):
        _discard_and_raise(folder, refusal)
    versions.check_not_overtaken(destination, current)
    leases.renew(folder)
    if not leases.has_manifest(folder):
        _check_and_write(publication, results)
        # Aborting revokes the lease and then looks for a manifest. This is the reverse order, so one sees the other.
        leases.renew(folder)
    storage.remove(work)
    if leases.read(folder):
        flush_version(folder)
        get_monitor(destination.version).check()
        if destination.parent:
            leases.release(storage.join(destination.dataset, destination.parent))
        versions.make_current(destination)
        leases.release(folder)
        _remove_checkpoints(publication)
    return folder


def _remove_checkpoints(publication: Publication) -> None:
    """Delete the checkpoints. Until the version is current, a later build may still need them."""
    if publication.parts:
        storage.remove(storage.join(publication.destination.folder, CHECKPOINTS))


def _check_and_write(publication: Publication, results: Results) -> None:
    """Run the checks, and write the version's remaining files, ending with the manifest."""
    spec, folder = publication.spec, publication.destination.folder
    publication.input_snapshot.check(folder)
    passes = [
        (stages, Counts.total(counts for index, counts in results.counts if index == number))
        for number, stages in enumerate(publication.stages)
    ]
    counts = passes[-1][1]
    layout = publication.parts and VersionLayout(spec, folder, publication.parts, results.outcomes, len(passes))
    if layout:
        layout.link_rejects()
        results = replace(results, shards=layout.shards, rejected_files=layout.rejected_files)
    manifest = _build_manifest(publication, results, counts)
    if layout:
        manifest = manifest.model_copy(update={"parts": layout.partitions, "removed_parts": layout.listing.removed})
    statistics = build_statistics(spec, publication.repeats, results.statistics, thinned=counts.thinned_hidden)
    if not counts.stopped_early:
        check_passes(passes)
        row_checks.check_records(manifest, statistics)
    version, summaries = Snapshot(folder, manifest, statistics), dict(results.statistics)
    samples = row_samples(spec, summaries)
    try:
        warnings = _run_checks(publication, version, counts, summaries, samples)
        if layout:
            _check_new_drift(publication, manifest, layout)
    except CheckError as error:
        _discard_and_raise(folder, _stored_refusal(folder) or str(error))

    if layout:
        layout.link_remaining_files()
    _check_files_exist(manifest, folder)
    fitted = add_fitted_values(publication.fitted, publication.analyses, dict(results.artifacts))
    if layout:
        warnings += partition_warnings(
            publication.destination, manifest, layout.listing, layout.last_outcomes, fitted.steps
        )
    manifest = manifest.model_copy(update={"warnings": [*manifest.warnings, *warnings]})
    sample_file = {split_checks.ROW_SAMPLE: split_checks.sample_bytes(samples)} if manifest.row_sample else {}
    _write_files(folder, {FITTED: _json_bytes(fitted), **publication.code, **sample_file})
    # The report reads `fitted.json`, so it is made only now.
    _write_files(folder, _metadata_files(spec, manifest, statistics, folder))
    _write_files(folder, {versions.MANIFEST: _json_bytes(manifest)})


def _run_checks(
    publication: Publication,
    version: Snapshot,
    counts: Counts,
    summaries: Mapping[SummaryKey, dict[str, Any]],
    samples: Mapping[str, RowSample],
) -> list[str]:
    """Raise `CheckError` for the first check of the whole version that fails, or else return the warnings."""
    spec, manifest = publication.spec, version.manifest
    row_checks.check_rows(manifest, spec.checks, version.folder, stopped_early=counts.stopped_early)
    split_checks.check_empty_splits(spec, manifest)
    split_checks.check_overlap(spec, samples)
    new_labels = list(label_checks.new_labels(spec, version, summaries, counts.respellings))
    for each in new_labels:
        label_checks.check_spelling(spec, each)
    check_skew(spec, version)
    erasure_checks.check_other_vocabularies(spec, publication.forgotten, version.folder)
    warnings = list(label_checks.unlearnable_warnings(spec, version, new_labels))
    if old := Baseline.of(publication.destination):
        moved = split_checks.moved_row_problems(spec, publication.split_identity, manifest, samples, old)
        raise_problems(old, [*baseline_problems(spec, old, version), *moved])
        warnings += moved_id_warnings(spec, old, manifest, version.folder)
    return warnings


def _check_new_drift(publication: Publication, manifest: Manifest, layout: VersionLayout) -> None:
    """Apply `max_new_drift` to the new and changed partitions that have records."""
    snapshots = {
        partition.name: Snapshot(publication.destination.folder, manifest, outcome.statistics)
        for partition, outcome in zip(manifest.parts or (), layout.last_outcomes, strict=True)
        if outcome.statistics and partition.records
    }
    if snapshots:
        check_partition_drift(publication.spec, publication.destination, snapshots)


def _check_files_exist(manifest: Manifest, folder: str) -> None:
    """Raise if a file that a worker wrote is not visible here, as when workers have separate disks."""
    if missing := [path for path in versions.missing_files(manifest, folder) if path != versions.STATISTICS]:
        raise RecordmillError(
            f"{storage.join(folder, missing[0])} was written but is not there, so nothing was published; "
            "every worker must see the same output folder"
        )


def _write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        storage.write_once(storage.join(folder, name), content)


def _row_sample_info(publication: Publication) -> RowSampleInfo | None:
    names, identity = publication.spec.split_names, publication.split_identity
    if len(names) == 1:
        return None
    training = names[publication.spec.training_split]
    return RowSampleInfo(
        path=split_checks.ROW_SAMPLE, training_split=training, columns=identity.columns, key=identity.key
    )


def _stored_refusal(folder: str) -> str:
    """Return the message of a check that failed in an earlier run of this phase, or an empty string."""
    return (storage.read_if_present(storage.join(folder, versions.REFUSAL)) or b"").decode()


def _discard_and_raise(folder: str, message: str) -> NoReturn:
    """Delete a version that failed a check, and raise `CheckError`.

    The rejects and checkpoints stay. So does the message, since a retry could not compute it from what is left.
    """
    refusal = storage.join(folder, versions.REFUSAL)
    with contextlib.suppress(OSError):
        storage.write_once(refusal, message.encode(errors="backslashreplace"))
    kept, parts = (storage.join(folder, rejects.FOLDER, ""), refusal), checkpoint_files(folder)
    paths = (file.path for file in storage.walk(folder))
    storage.remove_files(path for path in paths if not path.startswith(kept) and path not in parts)
    storage.remove_empty_folders(folder)
    leases.release(folder)
    raise CheckError(message) from None


def _build_manifest(publication: Publication, results: Results, counts: Counts) -> Manifest:
    spec = publication.spec
    shards: dict[str, list[Shard]] = {name: [] for name in spec.split_names}
    for shard_id, shard in sorted(results.shards, key=lambda pair: pair[0].index):
        inputs = publication.shard_inputs[shard_id.split]
        shards[spec.split_names[shard_id.split]].append(
            shard.model_copy(update={"input": inputs[shard_id.index]}) if inputs and not shard.part else shard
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
        vocabularies={name: artifacts[vocabulary_analysis(name)] for name in sorted(spec.vocabularies)},
        inputs=publication.inputs,
        row_sample=_row_sample_info(publication),
        warnings=sorted(counts.warnings),
    )


def _metadata_files(spec: Spec, manifest: Manifest, statistics: Statistics, folder: str) -> dict[str, bytes]:
    """Return the metadata files, other than the manifest, by name. The data files must already be in `folder`."""
    return {
        SPEC: dump_yaml(without_secret_paths(spec_data(spec))).encode(),
        "schema.pbtxt": schema_text(manifest).encode(),
        **statistics_files(manifest, statistics),
        versions.STATISTICS: _json_bytes(statistics),
        REPORT: render_report(spec, manifest, statistics, folder),
        **tfds_files(manifest),
    }


def _json_bytes(model: BaseModel) -> bytes:
    return model.model_dump_json(indent=1).encode() + b"\n"
