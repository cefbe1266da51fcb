"""The steps of the two passes: the one that makes the records, and the one before it that counts tokens."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps import Load
from recordmill.transforms.plan.sources import split_wants
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.steps.group import Group
from recordmill.transforms.steps.join import Join
from recordmill.transforms.steps.splits import AssignSplits
from recordmill.transforms.steps.step import Step
from recordmill.transforms.steps.to_ids import CountTokens, KeepText, ToIds


def with_splits(spec: Spec, steps: list[Step], read_plan: ReadPlan) -> list[Step]:
    """The steps with the one that assigns splits, placed as early as its columns have their values."""
    if spec.splits is None:
        return steps
    key, end = [want.text for want in split_wants(spec)], len(steps)
    if not key and (groups := [index for index, step in enumerate(steps) if isinstance(step, Group)]):
        key, end = steps[groups[0]].options.by, groups[0]
    for step in steps if not key else ():
        if isinstance(step, Join) or (isinstance(step.options, Load) and spec.source.format != "files"):
            raise SpecError(
                f"`key` is required with {step.label}: rows that share what it adds could land in different splits; "
                "name the column that must stay together",
                ("splits",),
            )
    place = max((_ready_after(name, steps[:end], read_plan) for name in key), default=0)
    return [*steps[:place], AssignSplits(spec.splits, key, spec), *steps[place:]]


def _ready_after(name: str, steps: Sequence[Step], read_plan: ReadPlan) -> int:
    """How many steps must run before a column has the values that decide the split."""
    ready = 0 if name in read_plan.seen or (not read_plan.seen and not any(step.opaque for step in steps)) else None
    for count, step in enumerate(steps, 1):
        if isinstance(step, Join):
            adds = ready is None and (not step.read_plan.seen or name in step.added_names(step.read_plan.seen))
        elif isinstance(step, ToIds):
            adds = name in step.writes and step.options.from_ != name  # A value and its id make the same splits.
        else:
            adds = name in step.writes or (step.opaque and name not in read_plan.seen)
        if adds or (step.fans_out and not isinstance(step, Join) and any(name == want.text for want in step.wants)):
            ready = count
    return ready or 0


def counting_steps(spec: Spec, steps: Sequence[Step]) -> list[Step]:
    """The steps up to the last that feeds a counted vocabulary, without those that read ids."""
    counted = [step for step in steps if isinstance(step, ToIds) and spec.vocabularies[step.options.vocabulary].counted]
    kept: list[Step] = []
    waiting: list[CountTokens] = []
    ids: set[str] = set()  # Columns whose text stands in for their ids.
    lost: set[str] = set()  # Columns made from ids.
    split = not any(isinstance(step, AssignSplits) for step in steps)
    for step in steps:
        if not counted and not waiting:
            break
        names = {name for want in step.wants for name in want.resolve(ids | lost)}
        needed = (
            step in counted or isinstance(step, Group) or (isinstance(step, AssignSplits) and _by_split(spec, steps))
        )
        if needed and (blocked := names & (lost if isinstance(step, Group) else ids | lost)):
            raise SpecError(
                f"a vocabulary's counts would depend on ids, through {min(blocked)!r}; use the column's text here",
                step.at,
            )
        if isinstance(step, ToIds) and not names & lost:
            kept.append(KeepText(step, spec, noted=step in counted))
            ids, lost = ids | set(step.writes), lost - set(step.writes)
            if step in counted:
                counted.remove(step)
                waiting.append(CountTokens(step, spec))
        elif isinstance(step, Group) or not (step.vocabularies or names & (ids | lost)):
            kept.append(step.without_ids(ids | lost))
            ids, lost = ids - set(step.writes), lost - set(step.writes)
        else:
            lost |= set(step.added_names(step.read_plan.seen) if isinstance(step, Join) else step.writes)
        split |= isinstance(step, AssignSplits)
        kept += [count for count in waiting if split or count.split is None]
        waiting = [count for count in waiting if count not in kept]
    return kept


def _by_split(spec: Spec, steps: Sequence[Step]) -> bool:
    """Whether any vocabulary is counted on one split alone."""
    return any(
        spec.vocabularies[step.options.vocabulary].counted and CountTokens(step, spec).split is not None
        for step in steps
        if isinstance(step, ToIds)
    )


def prune(
    steps: Sequence[Step], read_plan: ReadPlan, last: Sequence[ColumnUse], *, checks: bool
) -> tuple[list[Step], ReadPlan]:
    """Have each step and source keep only the columns that are needed later, the `last` wants included.

    Without `checks`, work that could only reject rows is left out too. That suits the counting pass of a build
    that any reject will fail.
    """
    live: set[str] | None = {name for want in last for name in want.names}
    kept = []
    for step in reversed(steps):
        if not checks and step.only_rejects and live is not None and not _matching(step.writes, live):
            continue
        step.keep = None if live is None else _AnyCase(live)
        if isinstance(step, Join):
            added = [*(name.removeprefix(step.options.prefix) for name in live or ()), *step.options.key.values()]
            step.read_plan = _producing(
                replace(step.read_plan, opaque=live is None), None if live is None else added, checks
            )
        if step.opaque or (isinstance(step, AssignSplits) and step.reads_whole_row):
            live = None
        elif live is not None:
            live = (live - set(step.writes)) | {name for want in step.wants for name in want.names}
        kept.append(step)
    opaque = any(step.opaque for step in kept)
    return kept[::-1], _producing(replace(read_plan, opaque=opaque), live, checks)


class _AnyCase(frozenset[str]):
    """Names that also match in another letter case, as they do in SQL."""

    def __new__(cls, names: Iterable[str]) -> "_AnyCase":
        return super().__new__(cls, (name.casefold() for name in names))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).casefold())


def _matching(names: Iterable[str], live: Collection[str]) -> set[str]:
    wanted = _AnyCase(live)
    return {name for name in names if name in wanted}


def _producing(read_plan: ReadPlan, live: Collection[str] | None, checks: bool) -> ReadPlan:
    if live is None or not read_plan.seen:
        return replace(read_plan, columns=None)
    checked = read_plan.types.keys() & read_plan.required if checks else set()
    return replace(read_plan, columns=frozenset(_matching([*read_plan.required, FILE_COLUMN], live) | checked))
