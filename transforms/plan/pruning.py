"""Pruning leaves out the columns and steps that a pass does not need. It never changes a result."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.running import with_neighbours
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step


@dataclass(frozen=True)
class _LiveColumns:
    """Holds the names that are still needed before step number `place`, in any letter case, as SQL reads them.

    All the steps of a pass share one table of `spans`, since a set for each would grow with the square of the spec.
    """

    spans: Mapping[str, Sequence[range]]
    place: int

    def __contains__(self, name: object) -> bool:
        for span in self.spans.get(str(name).casefold(), ()):  # noqa: SIM110  # A generator is slower, and this is hot.
            if self.place in span:
                return True
        return False


def keep_live_columns(source: Branch, steps: Sequence[Step], last: Sequence[ColumnUse], *, checks: bool) -> Branch:
    """Return the source with its steps, each keeping only the columns that are read later, or by `last`.

    With `checks`, a typed column is read even if no step needs it, since a bad value in it rejects its row.
    """
    spans = _spans(steps, last)
    last_to_read_all = max(
        (place for place, step in enumerate(steps) if step.opaque or step.reads_whole_row), default=-1
    )

    def live_before(place: int) -> _LiveColumns | None:
        return None if place <= last_to_read_all else _LiveColumns(spans, place)

    pruned = [step.keeping(live_before(place + 1), checks=checks) for place, step in enumerate(steps)]
    if pruned:
        pruned[0] = pruned[0].replaced(is_first=True)
    read_plan = replace(source.read_plan, opaque=any(step.opaque for step in steps))
    members = []
    for member in source.members:
        whole = keep_live_columns(member, [*member.steps, *steps], last, checks=checks)
        members.append(replace(whole, steps=whole.steps[: len(member.steps)]))
    read_plan = read_plan.producing(live_before(0), checks=checks)
    return replace(source, read_plan=read_plan, steps=with_neighbours(pruned), members=tuple(members))


def _spans(steps: Sequence[Step], last: Sequence[ColumnUse]) -> dict[str, list[range]]:
    """Map each name, in lower case, to the places from just after it is written to where it is last read."""
    spans: dict[str, list[range]] = {}
    needed_until = {name: len(steps) for use in last for name in use.names}
    for place, step in reversed(list(enumerate(steps))):
        for name in step.writes:
            if name in needed_until:
                spans.setdefault(name.casefold(), []).append(range(place + 1, needed_until.pop(name) + 1))
        for use in step.reads:
            for name in use.names:
                needed_until.setdefault(name, place)
    for name, until in needed_until.items():
        spans.setdefault(name.casefold(), []).append(range(until + 1))
    return spans


def idle_steps(steps: Sequence[Step], among: Container[Step] | None = None) -> set[Step]:
    """Return the steps that could only reject rows, since no later step reads what they write.

    An analysis can do without them in a build that any reject will fail. `among` limits which steps may count.
    """
    idle, live = set(), set[str]()
    for step in reversed(steps):
        if step.opaque:
            break
        is_read = any(name.casefold() in live for name in step.writes)
        serves_plan = step.assigns_splits or step.reads_whole_row or step.observes
        is_needed = is_read or serves_plan or (among is not None and step not in among)
        if step.effect is RowEffect.SAME and not is_needed:
            idle.add(step)
        else:
            live.update(name.casefold() for use in step.reads for name in use.names)
    return idle
