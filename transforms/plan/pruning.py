"""Leave out the columns that a pass does not need. That never changes a result."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from recordmill.transforms.plan.rewrites import fuse_steps
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.context import Branch, PlannedStep
from recordmill.transforms.steps.base.step import SecondSourceStep


@dataclass(frozen=True)
class _LiveColumns:
    """The names that are still needed before the step at `index`.

    They match in any letter case, since the data may have columns that the graph does not know. All the steps of a
    pass share one table of `spans`; a set for each would grow with the square of the spec.
    """

    spans: Mapping[str, Sequence[range]]
    index: int

    def __contains__(self, name: object) -> bool:
        for span in self.spans.get(str(name).casefold(), ()):  # noqa: SIM110  # A generator is slower, and this is hot.
            if self.index in span:
                return True
        return False


def keep_live_columns(branch: Branch, last: Sequence[ColumnUse], *, checks: bool) -> Branch:
    """Return the branch with each step keeping only the columns that are read later.

    Args:
        last: What is read after the last step.
        checks: Read a typed column even if no step needs it, since a bad value in it rejects its row.
    """
    steps, spans = branch.steps, _live_spans(branch.steps, last)
    last_to_read_all = max((index for index, step in enumerate(steps) if step.reads_all), default=-1)

    def live_before(index: int) -> _LiveColumns | None:
        return None if index <= last_to_read_all else _LiveColumns(spans, index)

    pruned = []
    for index, step in enumerate(steps):
        live = live_before(index + 1)
        second_source = _prune_second_source(step, live, checks=checks)
        pruned.append(replace(step, keep=live, is_first=index == 0, second_source=second_source))
    sources = []
    for source in branch.sources:
        whole = keep_live_columns(replace(source, steps=(*source.steps, *steps)), last, checks=checks)
        sources.append(replace(whole, steps=whole.steps[: len(source.steps)]))
    read_plan = replace(branch.read_plan, has_user_function=any(step.is_function for step in steps))
    read_plan = read_plan.select_columns(live_before(0), checks=checks)
    return replace(branch, read_plan=read_plan, steps=fuse_steps(pruned), sources=tuple(sources))


def _prune_second_source(planned: PlannedStep, live: Container[str] | None, *, checks: bool) -> Branch | None:
    step, source = planned.step, planned.second_source
    if source is None or not isinstance(step, SecondSourceStep):
        return None
    read_plan, needed = source.read_plan, {use.text for use in step.source_reads}
    if step.prefix is not None and live is None:
        return replace(source, read_plan=replace(read_plan, has_user_function=True).select_columns(None, checks=checks))
    if step.prefix is not None and live is not None:
        needed.update(name for name in read_plan.seen if step.prefix + name in live)
    return replace(source, read_plan=read_plan.select_columns(needed, checks=checks))


def _live_spans(steps: Sequence[PlannedStep], last: Sequence[ColumnUse]) -> dict[str, list[range]]:
    """Map each name, in lower case, to the step indices from just after it is written to where it is last read."""
    spans: dict[str, list[range]] = {}
    needed_until = {name: len(steps) for use in last for name in use.names}
    for index, step in reversed(list(enumerate(steps))):
        for name in step.writes:
            if name in needed_until:
                spans.setdefault(name.casefold(), []).append(range(index + 1, needed_until.pop(name) + 1))
        for use in step.reads:
            for name in use.names:
                needed_until.setdefault(name, index)
    for name, until in needed_until.items():
        spans.setdefault(name.casefold(), []).append(range(until + 1))
    return spans
