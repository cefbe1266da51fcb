"""Several sources are planned here. To the rest of the planner they are one, with the columns that the spec reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.schemas.sources import PlainSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import source_read
from recordmill.transforms.kernels.arrays import STRING, leaf_type
from recordmill.transforms.plan.checks import is_typed, rehearse_steps, trace_steps
from recordmill.transforms.plan.expected import expected_columns
from recordmill.transforms.plan.reuse import with_lenders_floats
from recordmill.transforms.plan.sources import settle_source, unmet_uses
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.listing import refuse_shared_files
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan
from recordmill.transforms.sources.tasks import ReadTasks
from recordmill.transforms.sources.widening import Reach
from recordmill.transforms.steps.base.column import KnownColumns
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step
from recordmill.transforms.steps.internal.union import Typed, Unite, united_type
from recordmill.transforms.steps.registry import make_steps


@dataclass(frozen=True)
class _Member:
    """This is one of the sources, with the columns that it has after its own steps."""

    name: str
    branch: Branch
    columns: ColumnTypes
    complete: bool
    """Whether it can have no other columns."""

    def type_of(self, use: ColumnUse) -> pa.DataType | None:
        return self.columns.get(use.resolve(self.columns)[0])


def settle_sources(
    spec: Spec,
    steps: Sequence[Step],
    files: Sequence[InputFile],
    limit: int | None,
    reach: Reach,
    lender: StoredRecipe | None,
) -> Branch:
    """Return the branch of all the spec's `sources`, as yet without the spec's `steps`. Each is read up to `limit`."""
    _check_shared_files(spec, files)
    members = []
    for index, name in enumerate(spec.sources or ()):
        own_files = [file for file in files if file.source == index]
        members.append(_settle_member(spec.with_only(name), name, steps, own_files, limit, reach, lender))
    wanted, required = _wanted_columns(spec, steps, members)
    types = dict(_united_types(wanted, members))
    _check_decimal_marks(spec, steps, wanted, members)
    fan_outs = max(sum(step.effect is RowEffect.MORE for step in each.branch.steps) for each in members)
    settings = {"wanted": wanted, "required": required, "types": types, "fan_outs": fan_outs}
    branches = [
        replace(each.branch, steps=(*each.branch.steps, Unite(each.name).replaced(**settings))) for each in members
    ]
    for member, branch in zip(members, branches, strict=True):
        if member.complete and branch.files:
            rehearse_steps(branch.steps[-1:], Batch.empty(dict.fromkeys(member.columns, pa.null())))
    seen: ColumnTypes = {use.text: types[use.text][1] if use.text in types else None for use in wanted}
    read_plan = ReadPlan(
        PlainSource(format="parquet", path="sources"),  # This stands for typed columns. No file is read by it.
        ("sources",),
        seen=seen | {SOURCE_COLUMN: STRING},
        required=frozenset(seen),
    )
    tasks = ReadTasks(
        tuple(task for branch in branches for task in branch.tasks.whole),
        tuple(part for branch in branches for part in branch.tasks.ranges),
        limit,
    )
    return Branch(read_plan, tuple(files), tasks, members=tuple(branches))


def _check_shared_files(spec: Spec, files: Sequence[InputFile]) -> None:
    """Refuse a file that two sources read alike into two splits. Their own steps or keys may pick different rows."""
    if not spec.splits_by_path:
        return
    ways = [repr(source.model_dump(exclude={"path"})) for source in spec.all_sources]
    for way in (way for way in dict.fromkeys(ways) if ways.count(way) > 1):
        with located("sources"):
            refuse_shared_files([file for file in files if ways[file.source] == way], spec.split_names)


def _settle_member(
    alone: Spec,
    name: str,
    later: Sequence[Step],
    files: Sequence[InputFile],
    limit: int | None,
    reach: Reach,
    lender: StoredRecipe | None,
) -> _Member:
    """Settle one source. `alone` is the spec with that as its only one."""
    own = [_prepared(step) for step in make_steps(alone, name)]
    steps, start = [*own, Unite(name), *later], ReadPlan(None, ("sources", name), stage=source_read(name))
    branch = settle_source(alone, steps, files, limit, reach, start)
    if lender and (typed := with_lenders_floats(alone, branch.read_plan, lender.of_source(name))):
        branch = settle_source(typed, steps, files, limit, reach, start)
    read_plan = branch.read_plan
    known = KnownColumns(read_plan)
    traced = trace_steps(own, known)
    columns = _types_after(traced, read_plan, known)
    return _Member(name, replace(branch, steps=tuple(own)), columns, known.complete)


def _prepared(step: Step) -> Step:
    if step.artifacts:
        raise SpecError(f"this needs {step.artifacts[0]}, so it belongs under the spec's `steps`", step.at)
    for extra in step.extras:
        require_extra(extra, step.stage.name)
    with located(*step.at):
        return step.prepared()


def _types_after(steps: Sequence[Step], read_plan: ReadPlan, known: KnownColumns) -> ColumnTypes:
    """Return the columns that some steps leave, with their types as far as a batch without rows shows those."""
    if not known.complete:
        return {}
    if is_typed(read_plan) and (batch := rehearse_steps(steps, Batch.empty(read_plan.seen))) is not None:
        return {name: column.type for piece in batch.unshared(batch.columns) for name, column in piece.columns.items()}
    changed = {name for step in steps for name in (*step.writes, *step.reshapes)}
    return {name: None if name in changed else read_plan.seen[name] for name in known}


def _wanted_columns(
    spec: Spec, steps: Sequence[Step], members: Sequence[_Member]
) -> tuple[tuple[ColumnUse, ...], frozenset[str]]:
    """Return a use for each column that the sources must agree on, and those that every source must have."""
    known = {name: None for member in members for name in member.columns}
    sure, possible = unmet_uses(spec, [Unite(""), *steps])
    wanted: dict[str, ColumnUse] = {}
    for use, is_sure in [*((use, True) for use in sure), *((use, False) for use in possible)]:
        if is_sure and all(member.complete for member in members):
            use.check(known)
        for name in use.resolve(known):
            if name in known or is_sure:
                wanted[name] = ColumnUse(name, (name,), use.at, use.sql or (name in wanted and wanted[name].sql))
    if any(step.opaque for step in steps):
        wanted = {name: ColumnUse.column(name, "sources") for name in known} | wanted
    wanted.pop(SOURCE_COLUMN, None)
    return tuple(wanted.values()), frozenset(expected_columns(spec, steps, sure, known))


def _united_types(wanted: Sequence[ColumnUse], members: Sequence[_Member]) -> Iterator[tuple[str, Typed]]:
    for use in wanted:
        found = [(member.name, kind) for member in members if (kind := member.type_of(use)) is not None]
        found = [(name, kind) for name, kind in found if not pa.types.is_null(kind)]
        if not found:
            continue
        first, united = found[0]
        for index, typed in enumerate(found):
            for earlier in found[:index]:  # Pair by pair, so that an error names the two that differ.
                united_type(use.text, earlier, typed)
            united = united_type(use.text, (first, united), typed)
        yield use.text, (first, united)


def _check_decimal_marks(
    spec: Spec, steps: Sequence[Step], wanted: Sequence[ColumnUse], members: Sequence[_Member]
) -> None:
    """Refuse to read text as numbers where the sources, and with them their decimal marks, are no longer told apart."""
    numbers = {step.fitted_column for step in steps} | {
        spec.column_of(name) for name, each in spec.all_features.items() if each.value_type not in ("string", "bytes")
    }
    written = {name for step in steps if step.fitted_column is None for name in step.writes}
    for member in members:
        if member.branch.read_plan.options.decimal == spec.decimal:
            continue
        for use in wanted:
            kind = member.type_of(use)
            if use.text in numbers - written and kind is not None and leaf_type(kind) == STRING:
                raise SpecError(
                    f"the sources differ in `decimal`, so {use.text!r} must have its type under `types`",
                    ("sources", member.name),
                )
