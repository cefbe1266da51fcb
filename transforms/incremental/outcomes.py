"""Running a job on a worker: reuse an earlier result if it is still valid, and otherwise convert the partition."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from recordmill.schemas.statistics import Statistics
from recordmill.transforms.incremental.conversion import convert_partition
from recordmill.transforms.incremental.jobs import Job, StoredResult
from recordmill.transforms.incremental.states import State, load_earlier_states, load_last_state
from recordmill.transforms.incremental.worker_cache import PassConfig, WorkerCache
from recordmill.transforms.output.dropped import Pairs
from recordmill.transforms.plan.passes import Repeats
from recordmill.transforms.shuffle.spill import deserialise
from recordmill.transforms.stats.collector import StatisticsCollector, build_statistics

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


def run_job(cache: WorkerCache, job: Job) -> tuple[JobOutcome, State]:
    """Reuse or convert a partition, and return the outcome and the partition's last state."""
    config = cache.config
    changes: list[tuple[str, ...]] = []
    for candidate in job.candidates:
        state, changed = _load_if_valid(cache, candidate)
        if state:
            result, reused = _with_current_artifacts(candidate, cache), True
            break
        changes.append(changed)
    else:
        record, state = convert_partition(cache, job)
        result, reused = StoredResult(config.destination.folder, record), False
    changed = changes[0] if changes and not reused else ()
    statistics = _statistics(config, job, state)
    outcome = JobOutcome(
        config.pass_index, job.partition_index, result, reused, changed, statistics, state.dropped_pairs
    )
    return outcome, state


def _load_if_valid(cache: WorkerCache, result: StoredResult) -> tuple[State | None, tuple[str, ...]]:
    """Return an earlier result's last state if it can be reused, and otherwise None with whatever changed."""
    if changed := cache.artifact_digests.changed(result.record.relies_on):
        return None, tuple(changed)
    state = load_last_state(result.folder, result.record.states)
    if state and cache.media.of(state.media) != state.media:
        return None, (MEDIA,)
    return state, ()


def partials_of(config: PassConfig, outcome: JobOutcome, last: State) -> Iterator[tuple[str, pa.Table]]:
    """Yield a partition's partial results, each with the name of its analysis."""
    for state in chain(load_earlier_states(outcome.result.folder, outcome.result.record.states), [last]):
        for name, content in state.partials:
            yield name, config.analyses[name].adjust_for_partition(deserialise(content), outcome.partition_index or 0)


def new_collector(config: PassConfig) -> StatisticsCollector:
    """Return a collector that can merge the compacted summaries of partitions."""
    return StatisticsCollector(config.spec, dict.fromkeys(config.repeats, Repeats.NEVER))


def _with_current_artifacts(result: StoredResult, cache: WorkerCache) -> StoredResult:
    """Restate a reused result's dependencies in terms of this build's artifacts.

    All partitions then refer to the same prefix of a growing vocabulary, so the next build hashes it only once.
    """
    old = result.record.relies_on
    new = {name: cache.artifact_digests.reliance(name, wholly=each.size is None) for name, each in old.items()}
    return result if new == old else StoredResult(result.folder, result.record.model_copy(update={"relies_on": new}))


def _statistics(config: PassConfig, job: Job, state: State) -> Statistics | None:
    """Return a new partition's own statistics, or None unless `max_new_drift` will check them."""
    if not (config.is_last and job.is_new and config.destination.parent) or config.spec.checks.max_new_drift is None:
        return None
    collector = new_collector(config)
    collector.merge(state.summaries)
    described = [(key, summary.describe()) for key, summary in collector.summaries.items()]
    return build_statistics(config.spec, config.repeats, described, thinned=False)
