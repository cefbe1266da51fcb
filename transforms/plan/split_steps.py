"""The steps that give the rows their splits, and that name those, are put among the spec's own steps here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.plan.sources import feature_uses
from recordmill.transforms.plan.split_key import SplitKey
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.steps.split_names import SPLIT_COLUMN, NameSplits
from recordmill.transforms.steps.splits import AssignSplits
from recordmill.transforms.steps.step import Branch, RowEffect, Step
from recordmill.transforms.steps.stratify import HashSplitKey, Stratify


def with_split_steps(spec: Spec, source: Branch, steps: Sequence[Step], key: SplitKey) -> tuple[Branch, list[Step]]:
    """Put in the steps that assign splits, and have the sources note the key's typed columns as they were read."""
    assert spec.splits is not None
    hashed = {part.as_read for part in key.parts if part.as_read and not spec.splits.column}
    earlier, uuids = list(steps[: key.place]), source.read_plan.uuids
    for index, step in enumerate(earlier):
        if step.branch and step.second_source:
            theirs = {name for name in step.branch.read_plan.types if step.second_source.prefix + name in hashed}
            theirs = {name for name in theirs if step.adds is None or step.second_source.prefix + name in step.adds}
            earlier[index] = step.with_branch(_noting(step.branch, theirs))
            uuids |= {(step.second_source.prefix + name, *below) for name, *below in step.branch.read_plan.uuids}
    typed = source.read_plan.types.keys()
    source = _noting(source, typed & hashed if key.parts else set(typed))
    names = tuple(column.name for column in key.columns)
    later = [step.replaced(split_columns=names) if step.opaque else step for step in steps[key.place :]]
    kind = AssignSplits if key.stratum is None else HashSplitKey
    if source.members and not key.parts:
        source = _hashing_rows_in_members(spec, source, kind)
    else:
        earlier.append(kind(spec.splits, key.parts, spec).replaced(uuids=uuids))
    if key.stratum is None:
        return source, [*earlier, *later]
    between, rest = later[: key.stratum.index - key.place], later[key.stratum.index - key.place :]
    for step in between:
        if step.effect is RowEffect.MERGED:
            raise SpecError(f"this column must be there before {step.stage.name}", ("splits", "stratify"))
    return source, [*earlier, *between, Stratify(spec.splits, key.stratum.name, spec), *rest]


def _hashing_rows_in_members(spec: Spec, source: Branch, kind: type[AssignSplits]) -> Branch:
    """Have each of several sources hash its whole rows before its own steps, just as it would alone."""
    assert spec.splits is not None and spec.sources is not None
    members, seen = [], dict(source.read_plan.seen)
    for name, member in zip(spec.sources, source.members, strict=True):
        stage = Stage(StageKind.STEP, f"sources.{name} splits", name)
        step = kind(spec.splits, (), spec.with_only(name)).replaced(uuids=member.read_plan.uuids, stage=stage)
        members.append(replace(_noting(member, set(member.read_plan.types)), steps=(step, *member.steps)))
        seen |= dict.fromkeys(step.writes, pa.int64())
    return replace(source, read_plan=replace(source.read_plan, seen=seen), members=tuple(members))


def with_split_names(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan) -> list[Step]:
    """Put in a step that makes `_split` wherever it is read, unless the data has a column of that name."""
    if SPLIT_COLUMN in read_plan.seen or any(SPLIT_COLUMN in (*step.writes, *(step.adds or ())) for step in steps):
        return list(steps)
    named: list[Step] = []
    for step in steps:
        if any(SPLIT_COLUMN in use.names for use in step.reads):
            named.append(NameSplits(step, spec))
        named.append(step)
    if any(SPLIT_COLUMN in use.names for use in feature_uses(spec)):
        named.append(NameSplits(None, spec))
    return named


def check_splits_come_first(steps: Sequence[Step]) -> None:
    assigning = [index for index, step in enumerate(steps) if step.assigns_splits]
    for step in steps[: max(assigning, default=0)]:
        if step.needs_splits:
            raise SpecError("the rows have no splits yet here; make the columns that decide them first", step.at)


def late_split_warnings(steps: Sequence[Step]) -> Iterator[str]:
    """Warn of a fit whose rows are dropped, repeated or merged before they have their splits."""
    assigning = [index for index, step in enumerate(steps) if step.assigns_splits]
    fitted = None
    for step in steps[: max(assigning, default=0)]:
        if step.fitted_column is not None and step.observations:
            fitted = fitted or step
        elif fitted and step.effect is not RowEffect.SAME:
            yield (
                f"{fitted.stage.name} is fitted on the rows as {step.stage.name} leaves them, since they get their "
                "splits only after that; to fit on the rows that reach it, derive what decides the splits first"
            )
            return


def _noting(branch: Branch, columns: set[str]) -> Branch:
    return replace(branch, read_plan=replace(branch.read_plan, as_read=frozenset(columns)))
