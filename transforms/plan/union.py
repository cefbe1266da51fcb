"""Plan several `sources`. To the rest of the planner they are one source, with the columns that the spec reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from recordmill.schemas.errors import SpecError, error_location
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.schemas.sources import PlainSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import source_read_stage
from recordmill.transforms.kernels.arrays import STRING, leaf_type
from recordmill.transforms.plan.checks import dry_run_steps, is_typed
from recordmill.transforms.plan.expected import expected_columns
from recordmill.transforms.plan.graph import ColumnGraph, final_uses
from recordmill.transforms.plan.reuse import declare_stored_floats
from recordmill.transforms.plan.sources import ResolvedSource, resolve_source
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.listing import refuse_shared_files
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan
from recordmill.transforms.sources.tasks import ReadTasks
from recordmill.transforms.sources.widening import ScanExtent
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import PlannedStep
from recordmill.transforms.steps.base.step import KeyedStep, RowEffect, SecondSourceStep, Step
from recordmill.transforms.steps.internal.union import AlignSource, CommonColumns, SourceType, common_type
from recordmill.transforms.steps.registry import make_steps, open_files


@dataclass(frozen=True)
class _NamedSource:
    """One of the sources, with the columns that it has after its own steps."""

    name: str
    source: ResolvedSource
    columns: ColumnTypes
    is_complete: bool
    """Whether it can have no other columns."""

    def type_of(self, use: ColumnUse) -> pa.DataType | None:
        return self.columns.get(use.resolve(self.columns)[0])


def resolve_union(
    spec: Spec,
    graph: ColumnGraph,
    files: Sequence[InputFile],
    limit: int | None,
    reach: ScanExtent,
    fitted_from: StoredRecipe | None,
) -> ResolvedSource:
    """Resolve all the spec's `sources`, as `resolve_source` does for one. Each is read up to `limit`."""
    _check_shared_files(spec, files)
    sources = []
    for index, name in enumerate(spec.sources or ()):
        own_files = [file for file in files if file.source == index]
        sources.append(
            _resolve_named(spec.with_single_source(name), name, graph.steps, own_files, limit, reach, fitted_from)
        )
    wanted, required = _wanted_columns(spec, graph, sources)
    types = dict(_united_types(wanted, sources))
    _check_decimal_marks(spec, graph, wanted, sources)
    fan_outs = max(sum(step.effect is RowEffect.MORE for step in each.source.own_steps) for each in sources)
    united = []
    for each in sources:
        unite = AlignSource(each.name, CommonColumns(wanted, required, types, fan_outs))
        united.append(replace(each.source, own_steps=(*each.source.own_steps, unite)))
        if each.is_complete and each.source.files:
            _dry_run(ColumnGraph([unite]), dict.fromkeys(each.columns, pa.null()))
    seen: ColumnTypes = {use.text: types[use.text][1] if use.text in types else None for use in wanted}
    read_plan = ReadPlan(
        PlainSource(format="parquet", path="sources"),  # A format with typed columns. No file is read by it.
        ("sources",),
        seen=seen | {SOURCE_COLUMN: STRING},
        required=frozenset(seen),
    )
    tasks = ReadTasks(
        tuple(task for each in united for task in each.tasks.whole),
        tuple(byte_range for each in united for byte_range in each.tasks.ranges),
        limit,
    )
    return ResolvedSource(read_plan, tuple(files), tasks, sources=tuple(united))


def _check_shared_files(spec: Spec, files: Sequence[InputFile]) -> None:
    """Refuse a file that two sources put into different splits. Sources that differ may pick different rows."""
    if not spec.splits_by_path:
        return
    settings = [repr(source.model_dump(exclude={"path"})) for source in spec.all_sources]
    for shared in (each for each in dict.fromkeys(settings) if settings.count(each) > 1):
        with error_location("sources"):
            refuse_shared_files([file for file in files if settings[file.source] == shared], spec.split_names)


def _resolve_named(
    alone: Spec,
    name: str,
    later: Sequence[Step],
    files: Sequence[InputFile],
    limit: int | None,
    reach: ScanExtent,
    fitted_from: StoredRecipe | None,
) -> _NamedSource:
    """Resolve one source. `alone` is the spec with that as its only one."""
    own = ColumnGraph(make_steps(alone, name))
    for node in own.nodes:
        if node.artifacts or isinstance(node.step, KeyedStep | SecondSourceStep):
            raise SpecError(
                f"this needs {next(iter(node.artifacts), 'more than one row at a time')}, so it belongs under the "
                f"spec's `steps`, where the column {SOURCE_COLUMN} tells the sources apart",
                node.step.at,
            )
        for extra in node.extras:
            require_extra(extra, node.name)
    steps = tuple(map(open_files, own.steps))
    graph, start = (
        ColumnGraph([*steps, AlignSource(name), *later]),
        ReadPlan(None, ("sources", name), stage=source_read_stage(name)),
    )
    source = resolve_source(alone, graph, files, limit, reach, start)
    if fitted_from and (typed := declare_stored_floats(alone, source.read_plan, fitted_from.of_source(name))):
        source = resolve_source(typed, graph, files, limit, reach, start)
    own = source.graph(steps)
    own.check()
    return _NamedSource(name, replace(source, own_steps=steps), _types_after(own, source.read_plan), own.is_complete)


def _dry_run(graph: ColumnGraph, types: ColumnTypes) -> Batch | None:
    return dry_run_steps(graph, [PlannedStep.of(node) for node in graph.nodes], Batch.empty(types))


def _types_after(graph: ColumnGraph, read_plan: ReadPlan) -> ColumnTypes:
    """Return the columns that a source's own steps leave, with their types as far as a batch without rows shows."""
    if not graph.is_complete:
        return {}
    if is_typed(read_plan) and (batch := _dry_run(graph, read_plan.seen)) is not None:
        return {
            name: column.type
            for piece in batch.unshare_in_slices(batch.columns)
            for name, column in piece.columns.items()
        }
    return {name: read_plan.seen[name] if graph.column(name).origin is Origin.SOURCE else None for name in graph.names}


def _wanted_columns(
    spec: Spec, graph: ColumnGraph, sources: Sequence[_NamedSource]
) -> tuple[tuple[ColumnUse, ...], frozenset[str]]:
    """Return a use for each column that the sources must agree on, and those that every source must have."""
    known = {name: None for each in sources for name in each.columns}
    sure, possible = graph.with_steps([AlignSource(""), *graph.steps]).unmet_uses(final_uses(spec))
    wanted: dict[str, ColumnUse] = {}
    for use, is_sure in [*((use, True) for use in sure), *((use, False) for use in possible)]:
        if is_sure and all(each.is_complete for each in sources):
            use.check(known)
        for name in use.resolve(known):
            if name in known or is_sure:
                wanted[name] = ColumnUse(name, (name,), use.at, use.sql or (name in wanted and wanted[name].sql))
    if graph.functions:
        wanted = {name: ColumnUse.column(name, "sources") for name in known} | wanted
    wanted.pop(SOURCE_COLUMN, None)
    return tuple(wanted.values()), frozenset(expected_columns(spec, graph, sure, known))


def _united_types(wanted: Sequence[ColumnUse], sources: Sequence[_NamedSource]) -> Iterator[tuple[str, SourceType]]:
    """Yield each wanted column whose type is known, with the type that holds its values from all the sources."""
    for use in wanted:
        found = [(each.name, kind) for each in sources if (kind := each.type_of(use)) is not None]
        found = [(name, kind) for name, kind in found if not pa.types.is_null(kind)]
        if not found:
            continue
        first, united = found[0]
        for index, typed in enumerate(found):
            for earlier in found[:index]:  # Pair by pair, so that an error names the two that differ.
                common_type(use.text, earlier, typed)
            united = common_type(use.text, (first, united), typed)
        yield use.text, (first, united)


def _check_decimal_marks(
    spec: Spec, graph: ColumnGraph, wanted: Sequence[ColumnUse], sources: Sequence[_NamedSource]
) -> None:
    """Refuse to parse text as numbers after sources with different decimal marks have been combined."""
    numbers = {column.parents[0].name for node in graph.nodes for column in node.made(Origin.FITTED)} | {
        spec.column_of(name)
        for name, feature in spec.all_features.items()
        if feature.value_type not in ("string", "bytes")
    }
    written = {name for node in graph.nodes if not node.made(Origin.FITTED) for name in node.writes}
    for each in sources:
        if each.source.read_plan.options.decimal == spec.decimal:
            continue
        for use in wanted:
            kind = each.type_of(use)
            if use.text in numbers - written and kind is not None and leaf_type(kind) == STRING:
                raise SpecError(
                    f"the sources differ in `decimal`, so {use.text!r} must have its type under `types`",
                    ("sources", each.name),
                )
