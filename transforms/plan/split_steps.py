"""Placing the steps that assign and name the splits among the spec's own steps."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.sources import feature_uses
from recordmill.transforms.plan.split_key import SplitKey, fields_of_columns, tokenized_columns, tokenized_fields
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step
from recordmill.transforms.steps.field_tree import FieldTree
from recordmill.transforms.steps.internal.splits import AssignSplits, HashRows
from recordmill.transforms.steps.internal.stratify import HashSplitKey, Stratify
from recordmill.transforms.steps.split_names import SPLIT_COLUMN, NameSplits


def with_split_steps(spec: Spec, source: Branch, steps: Sequence[Step], key: SplitKey) -> tuple[Branch, list[Step]]:
    """Put in the steps that assign splits."""
    assert spec.splits is not None
    earlier, later = list(steps[: key.place]), list(steps[key.place :])
    for index, step in enumerate(later):
        if step.opaque and not key.follows_dedupe and len(spec.split_names) > 1:
            names = tuple(column.name for column in key.columns if key.place + index < column.index)
            later[index] = step.replaced(split_columns=names)
    kind = AssignSplits if key.stratum is None else HashSplitKey
    if key.parts:
        earlier.append(kind(spec.splits, key.parts, spec))
    if not key.parts or key.follows_dedupe:
        source, first = _hashing_rows(spec, source, HashRows if key.parts else kind, steps)
        earlier = [*first, *earlier]
    if key.stratum is None:
        return source, [*earlier, *later]
    between, rest = later[: key.stratum.index - key.place], later[key.stratum.index - key.place :]
    for step in between:
        if step.effect is RowEffect.MERGED:
            raise SpecError(f"this column must be there before {step.stage.name}", ("splits", "stratify"))
    return source, [*earlier, *between, Stratify(spec.splits, key.stratum.name, spec), *rest]


def _hashing_rows(
    spec: Spec, source: Branch, kind: type[AssignSplits], steps: Sequence[Step]
) -> tuple[Branch, list[Step]]:
    """Return the source and the steps to run first. Each of several sources hashes its rows before its own steps."""
    assert spec.splits is not None
    history = History(steps, source.read_plan.seen)
    texts = tokenized_columns(spec, history, source.read_plan)
    fields = tokenized_fields(spec, history, source.read_plan)
    if spec.sources is None:
        names = {name.casefold(): name for name in texts}
        step = kind(spec.splits, (), spec).replaced(texts=names, text_fields=fields)
        return _noting_spellings(source), [step]
    members, seen = [], dict(source.read_plan.seen)
    for name, member in zip(spec.sources, source.members, strict=True):
        step = kind(spec.splits, (), spec.with_only(name))
        stage = Stage(StageKind.STEP, f"sources.{name} {step.stage.name}", name)
        step = step.replaced(
            texts=_own_texts(member, texts), text_fields=_own_fields(member, texts, fields), stage=stage
        )
        members.append(replace(_noting_spellings(member), steps=(step, *member.steps)))
        seen |= dict.fromkeys(step.writes, pa.int64())
    return replace(source, read_plan=replace(source.read_plan, seen=seen), members=tuple(members)), []


def _own_texts(member: Branch, texts: set[str]) -> dict[str, str]:
    """Map one source's columns behind `texts` to names. A renamed one is hashed as the other sources' copies are."""
    history, names = History(member.steps, member.read_plan.seen), dict[str, str]()
    for text in sorted(texts):
        own = history.makers(Column(text, len(member.steps)))[1]
        names |= {name.casefold(): text if len(own) == 1 else name for name in own}
    return names


def _own_fields(member: Branch, texts: set[str], fields: FieldTree) -> FieldTree:
    """Return the fields behind `texts` in one source. `fields` are those of the columns that its own steps leave."""
    history = History(member.steps, member.read_plan.seen)
    columns = [Column(text, len(member.steps)) for text in texts]
    unchanged = {column.name.casefold() for column in columns if history.last_change(column) is None}
    own = fields_of_columns(columns, history, member.read_plan)
    return {**own, **{name: below for name, below in fields.items() if name in unchanged}}


def _noting_spellings(branch: Branch) -> Branch:
    return replace(branch, read_plan=replace(branch.read_plan, as_read=frozenset(branch.read_plan.types)))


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
