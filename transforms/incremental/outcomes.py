"""Running a job on a worker: reuse an earlier result if it is still valid, and otherwise convert the partition."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recordmill.schemas.partitions import KeptFile
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.dropped import record_rows
from recordmill.transforms.dataset import checkpoints
from recordmill.transforms.incremental.artifacts import ArtifactDigests
from recordmill.transforms.incremental.conversion import add_summaries, convert_partition
from recordmill.transforms.incremental.jobs import Job, StoredResult
from recordmill.transforms.incremental.row_lists import ByPartition, RowLists, as_artifact
from recordmill.transforms.incremental.states import State, load_earlier_states, load_last_state
from recordmill.transforms.incremental.worker_cache import PassConfig, WorkerCache
from recordmill.transforms.output.dropped import Pairs, write_dropped
from recordmill.transforms.output.rejects import add_reject_key
from recordmill.transforms.plan.passes import Repeats
from recordmill.transforms.rows.batch import POSITION
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import integers_of, take_rows
from recordmill.transforms.shuffle.spill import deserialise
from recordmill.transforms.stats.collector import StatisticsCollector, build_statistics
from recordmill.transforms.steps.base.row_analysis import MATCH, ROW_ID
from recordmill.transforms.storage import storage

MEDIA = "a media file"
"""The entry of `JobOutcome.changed` for a changed media file. It is worded for messages."""


@dataclass(frozen=True)
class JobOutcome:
    """What a job produced or reused."""

    pass_index: int
    partition_index: int | None
    """As in `Job`."""
    result: StoredResult
    reused: bool
    changed: tuple[str, ...]
    """What invalidated the first earlier result: the names of artifacts, or `MEDIA`."""
    statistics: Statistics | None
    """The statistics of this partition alone, if `max_new_drift` needs them."""
    dropped_pairs: Pairs
    matches_file: KeptFile | None
    """The file in the new version that names the rows dropped for matching others. It is never reused."""


class FinishedJob(NamedTuple):
    outcome: JobOutcome
    state: State
    """The partition's last state."""
    partials: Iterator[tuple[str, pa.Table]]
    """The partition's partial results, each with the name of its analysis."""


def run_job(cache: WorkerCache, job: Job) -> FinishedJob:
    """Reuse or convert a partition."""
    config, listed = cache.config, _listed_rows(cache, job)
    own = {name: as_artifact(rows, job.partition) for name, rows in listed.items()}
    artifacts = cache.artifact_digests.with_row_lists(own)
    changes: list[tuple[str, ...]] = []
    for candidate in job.candidates:
        state, changed = _load_if_valid(cache, artifacts, candidate)
        if state:
            result, reused = _with_current_artifacts(candidate, artifacts), True
            result, state = _with_all_summaries(cache, job, own, result, state)
            break
        changes.append(changed)
    else:
        record, state = convert_partition(cache, job, artifacts)
        result, reused = StoredResult(config.destination.folder, record), False
    changed = changes[0] if changes and not reused else ()
    statistics = _statistics(config, job, state)
    matches_file = _write_matches(config, listed) if config.is_last else None
    outcome = JobOutcome(
        config.pass_index, job.partition_index, result, reused, changed, statistics, state.dropped_pairs, matches_file
    )
    return FinishedJob(outcome, state, _partials(config, job, artifacts, result, state))


def _listed_rows(cache: WorkerCache, job: Job) -> dict[str, pa.Table | None]:
    """Return a partition's rows in each list that the pass uses, or None where it has none."""
    return {
        name: artifact.read(job.partition_index)
        for name, artifact in cache.artifact_digests.by_name.items()
        if isinstance(artifact, RowLists)
    }


def _with_all_summaries(
    cache: WorkerCache, job: Job, own: Mapping[str, pa.Table], result: StoredResult, last: State
) -> tuple[StoredResult, State]:
    """Return a valid result and its last state, extended by any rows of the `selecting_list` that it lacks."""
    if (name := cache.config.selecting_list) is None:
        return result, last
    assert last.summarized is not None
    missing = np.flatnonzero(np.isin(integers_of(own[name], ROW_ID), last.summarized, invert=True))
    if not len(missing):
        return result, last
    artifacts = cache.artifact_digests.with_row_lists({**own, name: take_rows(own[name], missing)})
    record, last = add_summaries(cache, job, artifacts, result, last)
    return StoredResult(cache.config.destination.folder, record), last


def _write_matches(config: PassConfig, listed: Mapping[str, pa.Table | None]) -> KeptFile | None:
    """Write the listed rows that have a match. That may be another row in each build, in any partition."""
    counter, folder, attempt = RowCounter(), config.destination.folder, checkpoints.new_attempt_folder()
    for step in config.planned.steps:
        for rows in (listed.get(name) for name in step.artifacts):
            if rows is not None and MATCH in rows.column_names:
                record_rows(counter, step.stage, integers_of(rows, POSITION), integers_of(rows, MATCH))
    bucket = Bucket.of(map(add_reject_key, counter.rejects.drain()))
    path = write_dropped(bucket, storage.join(folder, attempt), config.input_names)
    file = path and storage.info(storage.join(folder, attempt, path))
    return KeptFile(path=f"{attempt}/{path}", bytes=file.size) if file else None


def _load_if_valid(
    cache: WorkerCache, artifacts: ArtifactDigests, result: StoredResult
) -> tuple[State | None, tuple[str, ...]]:
    """Return an earlier result's last state if it can be reused, and otherwise None with whatever changed."""
    if changed := artifacts.changed(result.record.relies_on):
        return None, tuple(changed)
    state = load_last_state(result.folder, result.record.states)
    if state and cache.media.of(state.media) != state.media:
        return None, (MEDIA,)
    return state, ()


def _partials(
    config: PassConfig, job: Job, artifacts: ArtifactDigests, result: StoredResult, last: State
) -> Iterator[tuple[str, pa.Table]]:
    for state in chain(load_earlier_states(result.folder, result.record.states), [last]):
        for name, content in state.partials:
            analysis, stored = config.analyses[name], deserialise(content)
            if isinstance(analysis, ByPartition):
                yield from ((name, table) for table in analysis.restore(stored, job.partition, artifacts.by_name))
            else:
                yield name, analysis.adjust_for_partition(stored, job.partition_index or 0)


def new_collector(config: PassConfig) -> StatisticsCollector:
    """Return a collector that can merge the compacted summaries of partitions."""
    return StatisticsCollector(config.spec, dict.fromkeys(config.repeats, Repeats.NEVER))


def _with_current_artifacts(result: StoredResult, artifacts: ArtifactDigests) -> StoredResult:
    """Restate a reused result's dependencies in terms of this build's artifacts.

    All partitions then refer to the same prefix of a growing vocabulary, so the next build hashes it only once.
    """
    old = result.record.relies_on
    new = {name: artifacts.reliance(name, wholly=each.size is None) for name, each in old.items()}
    return result if new == old else StoredResult(result.folder, result.record.model_copy(update={"relies_on": new}))


def _statistics(config: PassConfig, job: Job, state: State) -> Statistics | None:
    """Return a new partition's own statistics, or None unless `max_new_drift` will check them."""
    if not (config.is_last and job.is_new and config.destination.parent) or config.spec.checks.max_new_drift is None:
        return None
    collector = new_collector(config)
    collector.merge(state.summaries)
    described = [(key, summary.describe()) for key, summary in collector.summaries.items()]
    return build_statistics(config.spec, config.repeats, described, thinned=False)
