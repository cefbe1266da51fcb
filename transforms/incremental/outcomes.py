"""A worker decides here whether an earlier result still holds for a part, and converts the part if none does."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from recordmill.schemas.statistics import Statistics
from recordmill.transforms.incremental.conversion import convert_part
from recordmill.transforms.incremental.jobs import Job, Result
from recordmill.transforms.incremental.states import State, earlier_states, last_state
from recordmill.transforms.incremental.workshop import PartPass, Workshop
from recordmill.transforms.output.dropped import Pairs
from recordmill.transforms.plan.repeats import Repeats
from recordmill.transforms.shuffle.spill import deserialise
from recordmill.transforms.stats.collector import Collector, assemble

MEDIA = "a media file"


@dataclass(frozen=True)
class Outcome:
    """This is what became of a job."""

    number: int
    """The index of the pass."""
    rank: int | None
    result: Result
    reused: bool
    changed: tuple[str, ...]
    """What kept an earlier result from being reused: the names of artifacts, or `MEDIA`."""
    statistics: Statistics | None
    """Those of the part alone, where a check needs them."""
    dropped_pairs: Pairs


def run_job(workshop: Workshop, job: Job) -> tuple[Outcome, State]:
    """Return what became of a job, and the last of its states."""
    work, changes = workshop.work, list[tuple[str, ...]]()

    def outcome(result: Result, state: State, *, reused: bool) -> tuple[Outcome, State]:
        changed = () if reused or not changes else changes[0]
        statistics = _statistics(work, job, state)
        return Outcome(work.number, job.rank, result, reused, changed, statistics, state.dropped_pairs), state

    for candidate in job.candidates:
        changed = workshop.used.changed(candidate.record.relies_on)
        state = None if changed else last_state(candidate.folder, candidate.record.states)
        if state and workshop.media.of(state.media) != state.media:
            changed = [MEDIA]
        elif state:
            return outcome(_with_present_artifacts(candidate, workshop), state, reused=True)
        changes.append(tuple(changed))
    record, state = convert_part(workshop, job)
    return outcome(Result(work.destination.folder, record), state, reused=False)


def partials_of(work: PartPass, outcome: Outcome, last: State) -> Iterator[tuple[str, pa.Table]]:
    """Yield a part's partial results, each with the name of its analysis."""
    for states in (earlier_states(outcome.result.folder, outcome.result.record.states), [last]):
        for state in states:
            for name, content in state.partials:
                yield name, work.analyses[name].of_part(deserialise(content), outcome.rank or 0)


def collector_of_parts(work: PartPass) -> Collector:
    """Return a collector that the packed summaries of parts can be merged into."""
    return Collector(work.spec, dict.fromkeys(work.repeats, Repeats.NEVER))


def _with_present_artifacts(result: Result, workshop: Workshop) -> Result:
    """Describe a result by this build's artifacts. Otherwise each part would need its own prefix hashed."""
    old = result.record.relies_on
    new = {name: workshop.used.reliance(name, wholly=each.size is None) for name, each in old.items()}
    return result if new == old else Result(result.folder, result.record.model_copy(update={"relies_on": new}))


def _statistics(work: PartPass, job: Job, state: State) -> Statistics | None:
    if not (work.is_last and job.is_new and work.destination.parent) or work.spec.checks.max_new_drift is None:
        return None
    collector = collector_of_parts(work)
    collector.merge(state.summaries)
    described = [(key, summary.describe()) for key, summary in collector.summaries.items()]
    return assemble(work.spec, work.repeats, described, thinned=False)
