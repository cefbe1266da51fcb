"""Put each analysis into the first pass that can serve it. The last pass makes the records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import ENCODE, UNITE, Stage
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.plan import pruning
from recordmill.transforms.plan.graph import ColumnGraph, feature_uses
from recordmill.transforms.plan.rewrites import move_sql_together
from recordmill.transforms.plan.routes import Route, Router, StepSet, indices
from recordmill.transforms.rows.hidden_columns import SOURCE_ROWS
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.context import Branch, PlannedStep
from recordmill.transforms.steps.base.step import RowEffect, Step
from recordmill.transforms.steps.internal.observe import CopyText, Observe
from recordmill.transforms.storage import storage


class Artifact(NamedTuple):
    """The name of an analysis's result, or of a provisional form of it.

    A provisional form is used where an analysis needs a step that needs its own result, as when one vocabulary is used
    both before and after a `python` step. It sees only the steps up to `provisional_until`, and is not published.
    """

    analysis: str
    provisional_until: int | None = None

    def folder(self, version_folder: str) -> str:
        if self.provisional_until is None:
            return version_folder
        return storage.join(version_folder, WORK, f"provisional-{self.provisional_until}")


class Repeats(Enum):
    """How a hidden column's values are repeated among the records, so that statistics can count each once."""

    NEVER = auto()
    ADJACENT = auto()
    """The repeats are in neighbouring rows, which may lie in several batches."""
    SCATTERED = auto()
    """A shuffle may have put them anywhere."""


@dataclass(frozen=True)
class Pass:
    """One reading of the source, with the steps that it needs."""

    source: Branch
    makes: tuple[Artifact, ...]
    """The artifacts of its analyses. Only the last pass has none."""
    uses: tuple[Artifact, ...]
    listed_stages: tuple[Stage, ...] = ()
    """For the last pass, its stages in the spec's order, in which users see them."""
    repeats: Mapping[str, Repeats] = field(default_factory=dict)
    """For the last pass, how each hidden column is repeated."""

    @property
    def steps(self) -> tuple[PlannedStep, ...]:
        return self.source.steps

    @property
    def stages(self) -> list[Stage]:
        """The stages at which its rows are counted, in order."""
        return [*_stages_of(self.source), *([] if self.makes else [ENCODE])]


@dataclass(frozen=True)
class Schedule:
    constants: tuple[Artifact, ...]
    """The artifacts that need no rows, and so no pass."""
    passes: tuple[Pass, ...]


def schedule_passes(
    spec: Spec, graph: ColumnGraph, branch: Branch, analyses: Mapping[str, Analysis], sampling: Sequence[Step]
) -> Schedule:
    """Schedule the passes of a build.

    Args:
        graph: All the steps, in the spec's order.
        branch: The source with those same steps.
        sampling: The steps that hash rows for the split checks. The last pass runs one first, and any other after its
            last user function.
    """
    tolerates_rejects, listed = spec.checks.max_rejected != 0, (*_stages_of(branch), ENCODE)
    used = {name: None for node in graph.nodes for name in node.artifacts}
    if not tolerates_rejects:
        # Every pass follows one order. Otherwise a row could be rejected before an analysis, and yet reach its step.
        order = [node.index for node in move_sql_together(graph.nodes)]
        graph = graph.with_steps(graph.steps[index] for index in order)
        branch = replace(branch, steps=tuple(branch.steps[index] for index in order))

    scheduler = _Scheduler(Router(graph, analyses, tolerates_rejects=tolerates_rejects), analyses)
    for name in analyses:
        scheduler.schedule(Artifact(name))
    passes = []
    for each in scheduler.passes:
        routed = replace(branch, steps=tuple(each.steps(graph, branch.steps)))
        source = pruning.keep_live_columns(routed, [], checks=tolerates_rejects)
        passes.append(Pass(source, tuple(each.makes.values()), tuple(each.uses.values())))

    end = graph.functions[-1].index + 1 if graph.functions else 0
    hashing = [_plan_alone(step) for step in sampling]
    steps = _mark_fan_outs([*hashing[:1], *branch.steps[:end], *hashing[1:], *branch.steps[end:]])
    source = pruning.keep_live_columns(replace(branch, steps=steps), feature_uses(spec), checks=True)
    passes.append(Pass(source, (), tuple(map(Artifact, used)), listed, _find_repeats(steps)))
    return Schedule(tuple(scheduler.constants), tuple(passes))


@dataclass
class _SharedPass:
    """A pass to which analyses are being added. It knows each by name, so it can make and use only one form of each."""

    makes: dict[str, Artifact] = field(default_factory=dict)
    uses: dict[str, Artifact] = field(default_factory=dict)
    routes: list[Route] = field(default_factory=list)
    runs: StepSet = 0
    skipped: StepSet = 0

    def accepts(self, artifact: Artifact, route: Route, uses: Sequence[Artifact]) -> bool:
        if artifact.analysis in self.makes or any(self.uses.get(each.analysis, each) != each for each in uses):
            return False
        return not (route.runs & ~route.skipped & self.skipped or self.runs & ~self.skipped & route.skipped)

    def add(self, artifact: Artifact, route: Route, uses: Sequence[Artifact]) -> None:
        self.makes[artifact.analysis] = artifact
        self.uses.update((each.analysis, each) for each in uses)
        self.routes.append(route)
        self.runs |= route.runs
        self.skipped |= route.skipped

    def steps(self, graph: ColumnGraph, planned: Sequence[PlannedStep]) -> Iterator[PlannedStep]:
        """Yield the steps of all the routes, with an `Observe` step wherever an analysis sees the rows."""
        observing: dict[int, list[Observe]] = defaultdict(list)
        provisional = 0
        for route in self.routes:
            provisional |= route.provisional
            for node, observation in route.observers:
                observing[node.index].append(Observe(node.step, observation, route.splits))
        runs = set(indices(self.runs))
        for index in sorted(runs | observing.keys()):
            yield from map(_plan_alone, sorted(observing[index], key=lambda step: step.options.analysis))
            if index not in runs:
                continue
            if self.skipped >> index & 1:
                [ids] = graph.nodes[index].outputs
                yield _plan_alone(CopyText(planned[index].step, ids.parents[0].name, ids.name))
            else:
                yield replace(planned[index], is_provisional=bool(provisional >> index & 1))


@dataclass
class _Scheduler:
    router: Router
    analyses: Mapping[str, Analysis]
    constants: list[Artifact] = field(default_factory=list)
    passes: list[_SharedPass] = field(default_factory=list)
    _first_use: dict[Artifact, int] = field(default_factory=dict)
    """For each artifact that has been scheduled, the index of the first pass that can use it."""
    _in_progress: set[str] = field(default_factory=set)

    def schedule(self, artifact: Artifact) -> int:
        """Put an artifact into a pass, after those that it needs, and return the first pass that can use it."""
        if artifact not in self._first_use:
            self._first_use[artifact] = self._find_pass(artifact)
        return self._first_use[artifact]

    def _find_pass(self, artifact: Artifact) -> int:
        name, until = artifact.analysis, artifact.provisional_until
        route = self.router.route(name, until)
        if not route.observers:
            self.constants.append(artifact)
            return 0
        if until is None:
            self._in_progress.add(name)
        uses = list(self._needed_by(route))
        number = max(map(self.schedule, uses), default=0)
        if until is None:
            self._in_progress.remove(name)
        while number < len(self.passes) and not self.passes[number].accepts(artifact, route, uses):
            number += 1
        if number == len(self.passes):
            self.passes.append(_SharedPass())
        self.passes[number].add(artifact, route, uses)
        return number + 1

    def _needed_by(self, route: Route) -> Iterator[Artifact]:
        """Yield the artifacts that a route uses, in their provisional form where the final one would make a cycle."""
        for name, last_use in route.artifacts.items():
            if self.analyses[name].picks_rows and self._waits(name, set()):
                yield Artifact(name, last_use)
            elif name not in self._in_progress:
                yield Artifact(name)
            elif name in route.needs_ids:
                column, at = route.needs_ids[name]
                message = f"a vocabulary's counts would depend on ids, through {column!r}; use the column's text here"
                raise SpecError(message, at)
            else:
                yield Artifact(name, last_use)

    def _waits(self, name: str, seen: set[str]) -> bool:
        """Return whether an analysis is being scheduled, or needs one that is, however indirectly."""
        if name in self._in_progress:
            return True
        if Artifact(name) in self._first_use:
            return False
        seen.add(name)
        return any(self._waits(needed, seen) for needed in self.router.route(name).artifacts if needed not in seen)


def _plan_alone(step: Step) -> PlannedStep:
    """Plan a step that the graph need not know of, since no other step depends on it."""
    return PlannedStep.of(ColumnGraph([step]).nodes[0])


def _stages_of(branch: Branch) -> Iterator[Stage]:
    yield branch.read_plan.stage
    for source in branch.sources:
        yield from (stage for stage in _stages_of(source) if stage != UNITE)
    if branch.sources:
        yield UNITE
    for step in branch.steps:
        if step.second_source:
            yield from _stages_of(step.second_source)
        yield step.stage


def _mark_fan_outs(steps: Sequence[PlannedStep]) -> tuple[PlannedStep, ...]:
    last = max(
        (index for index, each in enumerate(steps) if each.step.effect is RowEffect.MORE or each.overlaps), default=0
    )
    return (*(replace(step, fan_out_follows=True) for step in steps[:last]), *steps[last:])


def _find_repeats(steps: Sequence[PlannedStep]) -> dict[str, Repeats]:
    repeats = {SOURCE_ROWS: Repeats.NEVER}
    for planned in steps:
        fans_out = planned.step.effect is RowEffect.MORE
        for name, before in repeats.items() if planned.shuffles or fans_out else ():
            if planned.shuffles and (planned.overlaps or before is Repeats.ADJACENT):
                repeats[name] = Repeats.SCATTERED
            elif fans_out and before is Repeats.NEVER:
                repeats[name] = Repeats.ADJACENT
        repeats.update(dict.fromkeys(planned.hidden, Repeats.ADJACENT if fans_out else Repeats.NEVER))
    return repeats
