"""Each analysis is put into the first pass that can serve it. The last pass makes the records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import ENCODE, UNITE, Stage
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.plan import pruning
from recordmill.transforms.plan.ordering import in_quick_order
from recordmill.transforms.plan.routes import Route, find_route
from recordmill.transforms.plan.sources import feature_uses
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class Artifact:
    """This names the result of an analysis, or of a draft of it.

    A draft stands in where an analysis needs a step that needs its own result, as when one vocabulary is used both
    before and after a `python` step. It sees only the steps up to `draft_until`, and is not published.
    """

    analysis: str
    draft_until: int | None = None

    def folder(self, version_folder: str) -> str:
        if self.draft_until is None:
            return version_folder
        return storage.join(version_folder, WORK, f"draft-{self.draft_until}")


@dataclass(frozen=True)
class Pass:
    """A pass is one reading of the source, with the steps that it needs."""

    source: Branch
    makes: tuple[Artifact, ...]
    """The artifacts of its analyses. Only the last pass has none."""
    uses: tuple[Artifact, ...]
    listed_stages: tuple[Stage, ...] = ()
    """For the last pass, its stages in the spec's order, in which users see them."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.source.steps

    @property
    def stages(self) -> list[Stage]:
        """Return the stages at which its rows are counted, in order."""
        return [*_stages_of(self.source), *([] if self.makes else [ENCODE])]


@dataclass(frozen=True)
class Schedule:
    constants: tuple[Artifact, ...]
    """The artifacts that no step shows any rows to, so that they need no pass."""
    passes: tuple[Pass, ...]


def schedule_passes(
    spec: Spec, source: Branch, steps: Sequence[Step], analyses: Mapping[str, Analysis], sampling: Sequence[Step]
) -> Schedule:
    """Schedule the passes. The last runs `sampling` first and after its last function, and does not list it."""
    tolerates_rejects = spec.checks.max_rejected != 0
    # Every pass follows one order. Otherwise a row could be rejected before an analysis, and yet reach its step.
    ordered = steps if tolerates_rejects else in_quick_order(steps)
    scheduler = _Scheduler(ordered, analyses, tolerates_rejects)
    for name in analyses:
        scheduler.place(Artifact(name))
    passes = []
    for jobs in scheduler.passes:
        slots = {slot: step for job in jobs for slot, step in job.route.steps.items()}
        route = [slots[slot] for slot in sorted(slots)]
        branch = pruning.keep_live_columns(source, route, [], checks=tolerates_rejects)
        uses = {artifact: None for job in jobs for artifact in job.uses}
        passes.append(Pass(branch, tuple(job.artifact for job in jobs), tuple(uses)))
    end = max((index + 1 for index, step in enumerate(ordered) if step.opaque), default=0)
    last_steps = _marking_fan_outs([*sampling[:1], *ordered[:end], *sampling[1:], *ordered[end:]])
    last = pruning.keep_live_columns(source, last_steps, feature_uses(spec), checks=True)
    listed = (*_stages_of(replace(source, steps=tuple(steps))), ENCODE)
    used = {name: None for step in steps for name in step.artifacts}
    return Schedule(tuple(scheduler.constants), (*passes, Pass(last, (), tuple(map(Artifact, used)), listed)))


@dataclass(frozen=True)
class _Job:
    artifact: Artifact
    route: Route
    uses: tuple[Artifact, ...]

    def can_share_a_pass_with(self, other: "_Job") -> bool:
        """A pass knows an analysis by its name, so it can make and use only one form of each."""
        uses = {*self.uses, *other.uses}
        if self.artifact.analysis == other.artifact.analysis or len({each.analysis for each in uses}) < len(uses):
            return False
        return self.route.agrees_with(other.route)


@dataclass
class _Scheduler:
    steps: Sequence[Step]
    analyses: Mapping[str, Analysis]
    keep_idle_steps: bool
    constants: list[Artifact] = field(default_factory=list)
    passes: list[list[_Job]] = field(default_factory=list)
    _ready_before: dict[Artifact, int] = field(default_factory=dict)
    """For each artifact that has its place, the index of the first pass that can use it."""
    _being_placed: set[str] = field(default_factory=set)

    def place(self, artifact: Artifact) -> int:
        """Give an artifact its place, after those that it needs, and return the first pass that can use it."""
        if artifact not in self._ready_before:
            self._ready_before[artifact] = self._find_place(artifact)
        return self._ready_before[artifact]

    def _find_place(self, artifact: Artifact) -> int:
        name, until = artifact.analysis, artifact.draft_until
        route = find_route(self.steps, self.analyses, name, draft_until=until, keep_idle_steps=self.keep_idle_steps)
        if not route.steps:
            self.constants.append(artifact)
            return 0
        if until is None:
            self._being_placed.add(name)
        job = _Job(artifact, route, tuple(self._needed_by(route)))
        number = max(map(self.place, job.uses), default=0)
        if until is None:
            self._being_placed.remove(name)
        while number < len(self.passes) and not all(map(job.can_share_a_pass_with, self.passes[number])):
            number += 1
        if number == len(self.passes):
            self.passes.append([])
        self.passes[number].append(job)
        return number + 1

    def _needed_by(self, route: Route) -> Iterator[Artifact]:
        for name, last_use in route.artifacts.items():
            if self.analyses[name].picks_rows and self._waits(name, set()):
                yield Artifact(name, last_use)  # Its true form comes later, from the true forms of what it needs.
            elif name not in self._being_placed:
                yield Artifact(name)
            elif name in route.needs_ids:
                column, at = route.needs_ids[name]
                message = f"a vocabulary's counts would depend on ids, through {column!r}; use the column's text here"
                raise SpecError(message, at)
            else:
                yield Artifact(name, last_use)

    def _waits(self, name: str, seen: set[str]) -> bool:
        """Return whether an analysis is being placed, or needs one that is, however indirectly."""
        if name in self._being_placed:
            return True
        if Artifact(name) in self._ready_before:
            return False
        seen.add(name)
        route = find_route(self.steps, self.analyses, name, keep_idle_steps=self.keep_idle_steps)
        return any(self._waits(needed, seen) for needed in route.artifacts if needed not in seen)


def _stages_of(branch: Branch) -> Iterator[Stage]:
    yield branch.read_plan.stage
    for member in branch.members:
        yield from (stage for stage in _stages_of(member) if stage != UNITE)
    if branch.members:
        yield UNITE
    for step in branch.steps:
        if step.branch:
            yield from _stages_of(step.branch)
        yield step.stage


def _marking_fan_outs(steps: Sequence[Step]) -> list[Step]:
    repeating = [index for index, step in enumerate(steps) if step.effect is RowEffect.MORE or step.overlaps]
    last = max(repeating, default=0)
    return [step.replaced(fan_out_follows=index < last) for index, step in enumerate(steps)]
