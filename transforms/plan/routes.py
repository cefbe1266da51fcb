"""A route holds the steps that the rows must go through on their way to one analysis.

It follows from the analysis and the spec alone, so an analysis gives the same result whichever pass it is put in.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from recordmill.schemas.errors import Location
from recordmill.transforms.plan import pruning
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.analysis import Analysis, Observation
from recordmill.transforms.steps.base.step import RowEffect, Step
from recordmill.transforms.steps.internal.observe import Observe


class _Side(IntEnum):
    BEFORE = 0
    AT = 1


@dataclass(frozen=True, order=True)
class Slot:
    """A slot is a place in a pass: before or at one of the spec's steps. Slots sort in the order of running."""

    index: int
    side: _Side = _Side.AT
    name: str = ""


@dataclass
class Route:
    steps: dict[Slot, Step] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    """The indices of the steps that must not run, or only as their stand-ins."""
    needs_ids: dict[str, tuple[str, Location]] = field(default_factory=dict)
    """The artifacts whose ids go into the observed columns or their splits, each with such a column and its step."""

    @property
    def artifacts(self) -> dict[str, int]:
        """Map each artifact that the steps use to the index of the last step that does."""
        return {name: slot.index for slot, step in sorted(self.steps.items()) for name in step.artifacts}

    def agrees_with(self, other: "Route") -> bool:
        """Return whether one pass can serve both routes."""
        return not (self._run & other.skipped or other._run & self.skipped)

    @property
    def _run(self) -> set[int]:
        return {slot.index for slot in self.steps if slot.side is _Side.AT} - self.skipped


def find_route(
    steps: Sequence[Step],
    analyses: Mapping[str, Analysis],
    name: str,
    *,
    draft_until: int | None = None,
    keep_idle_steps: bool,
) -> Route:
    """Return the route of an analysis, or of its draft, which observes every split up to the step `draft_until`."""
    observers = steps if draft_until is None else steps[: draft_until + 1]
    observed = {
        index: observation
        for index, step in enumerate(observers)
        for observation in step.observations
        if observation.analysis == name
    }
    if not observed:
        return Route()
    splits = analyses[name].splits if draft_until is None else None
    id_steps = {index for index, step in enumerate(steps) if any(analyses[used].gives_ids for used in step.artifacts)}
    to_skip = id_steps if analyses[name].skips_ids else set()
    needs_ids: dict[str, tuple[str, Location]] = {}
    while True:
        walk = _Walk(steps, observed, splits, to_skip)
        needs_ids = walk.route.needs_ids | needs_ids
        if not walk.missed:
            break
        to_skip = to_skip - walk.missed
    route = Route(walk.route.steps, walk.route.skipped, needs_ids)
    _skip_tests_of_draft_size(route, name)
    ordered = [step for _, step in sorted(route.steps.items())]
    dispensable = set() if analyses[name].picks_rows else _working_on_fitted_values(ordered)
    idle = pruning.idle_steps(ordered, dispensable if keep_idle_steps else None)
    route.steps = {slot: step for slot, step in route.steps.items() if step not in idle}
    return route


def _working_on_fitted_values(steps: Sequence[Step]) -> set[Step]:
    """Return the fitted steps, and those that derive columns from theirs.

    An analysis never waits for one of these only because it might reject a row, or each fit would need its own pass.
    """
    found, columns = set(), set[str]()
    for step in steps:
        reads_fitted = any(name.casefold() in columns for use in step.reads for name in use.names)
        if step.writes and (step.fitted_column is not None or reads_fitted):
            found.add(step)
            columns.update(name.casefold() for name in step.writes)
    return found


def _skip_tests_of_draft_size(route: Route, name: str) -> None:
    """Leave out the steps that would only drop rows by the size of the analysis's draft, which is not final."""
    unsure: set[str] = set()
    for slot, step in sorted(route.steps.items()):
        reads_size = name in step.artifacts and not step.ids_of() and not step.assigns_splits
        if not reads_size and not any(unsure.intersection(use.resolve(unsure)) for use in step.reads):
            unsure.difference_update(step.writes)
        elif step.writes:
            unsure.update(step.writes)
            route.steps[slot] = step.replaced(is_provisional=True)
        elif not (step.reshapes or step.key or step.branch or step.assigns_splits or step.observes):
            del route.steps[slot]
            route.skipped.add(slot.index)


class _Walk:
    """Goes through the steps once, without those in `to_skip` and those that read what they would have written.

    Some steps cannot be left out. Where one of them lacks a column, the skipped steps that are the cause are `missed`.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        observed: Mapping[int, Observation],
        splits: tuple[int, ...] | None,
        to_skip: Collection[int],
    ) -> None:
        self.route, self.missed = Route(), set[int]()
        self._steps, self._splits, self._to_skip = steps, splits, to_skip
        self._lacking: dict[str, set[int]] = {}
        """For each column that does not have its true values, the skipped steps that are the cause."""
        self._stand_ins: set[str] = set()
        self._causes_so_far: set[int] = set()
        for index, step in enumerate(steps[: max(observed) + 1]):
            if observation := observed.get(index):
                self._need_ids(step, observation.columns)
                self.route.steps[Slot(index, _Side.BEFORE, observation.analysis)] = Observe(step, observation, splits)
            if index < max(observed):
                self._take(index, step)

    def _take(self, index: int, step: Step) -> None:
        causes = self._causes(step.reads)
        itself = {index} if index in self._to_skip else set()
        if step.opaque:
            self.missed |= self._causes_so_far
        elif step.assigns_splits and self._splits is not None:
            self._need_ids(step, step.reads)
            self.missed |= itself
        elif step.effect is RowEffect.MERGED:
            # A key is only compared, which its stand-in allows. A column that is also ordered by is read twice.
            uses = list(step.reads)
            for name in self._stand_ins.intersection(step.key):
                uses.remove(next(use for use in uses if use.text == name))
            self.missed |= self._causes(uses)
        elif step.adds is None or step.is_always_run:
            self.missed |= causes
        elif causes or itself:
            self._skip(index, step, causes | itself, None if causes else step.stand_in())
            return
        self.route.steps[Slot(index)] = step
        for name in step.writes:
            self._lacking.pop(name, None)
            self._stand_ins.discard(name)

    def _skip(self, index: int, step: Step, causes: set[int], stand_in: Step | None) -> None:
        changed = (*step.writes, *step.reshapes, *(step.adds or ()))
        self.route.skipped.add(index)
        self._causes_so_far |= causes
        self._lacking.update(dict.fromkeys(changed, causes))
        self._stand_ins.difference_update(changed)
        if stand_in:
            self.route.steps[Slot(index)] = stand_in
            self._stand_ins.update(step.writes)

    def _need_ids(self, step: Step, uses: Sequence[ColumnUse]) -> None:
        for column in (name for use in uses for name in use.resolve(self._lacking)):
            for cause in self._lacking.get(column, ()):
                self.missed.add(cause)
                self.route.needs_ids |= dict.fromkeys(self._steps[cause].artifacts, (column, step.at))

    def _causes(self, uses: Sequence[ColumnUse]) -> set[int]:
        return {cause for use in uses for name in use.resolve(self._lacking) for cause in self._lacking.get(name, ())}
