"""Find the types of a source's columns: from the first rows of its files and, where that is not enough, from more."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from recordmill.schemas.errors import SpecError, located
from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.sources.columns import ColumnUse, settle_columns
from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.peeking import peek_columns
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan
from recordmill.transforms.sources.source import reader_for
from recordmill.transforms.sources.widening import (
    HEAD,
    Reach,
    Widening,
    widened_types,
    with_meant_fields_first,
    with_one_spelling,
)
from recordmill.transforms.steps.base.fields import FieldTrace
from recordmill.transforms.steps.base.step import Step
from recordmill.transforms.steps.base.versions import Header

_BLOCK_BYTES = 1 << 20


def resolve_types(
    read_plan: ReadPlan,
    files: Sequence[InputFile],
    sure: Sequence[ColumnUse],
    possible: Sequence[ColumnUse],
    fields_in: Callable[[ColumnTypes], FieldUse],
    reach: Reach,
    limit: int | None = None,
) -> ReadPlan:
    """Fill in a plan's columns, as `settle_columns` does, with types that every batch will have or be checked for."""
    reader = reader_for(read_plan, _BLOCK_BYTES)
    if not isinstance(reader, Widening):
        return settle_columns(read_plan, files, sure, possible)

    def resolve(late: ColumnTypes) -> ReadPlan:
        found = settle_columns(replace(read_plan, seen=late), files, sure, possible)
        return replace(found, fields=replace(fields_in(found.seen), typed_by_head=frozenset(typed_by_head)))

    typed_by_head: set[FieldPath] = set()
    late: ColumnTypes = {}
    try:
        found = resolve(late)
    except SpecError:
        if reader.varying or not (late := _late_declared_columns(reader, read_plan, files)):
            raise
        found = resolve(late)
    if not found.seen:
        return replace(found, fields=None)
    typed_by_head.update(path for name, kind in found.seen.items() for path in _typed_paths((name,), kind))
    fields = replace(fields_in(found.seen), typed_by_head=frozenset(typed_by_head))
    found = replace(found, fields=fields)
    if reader.varying and (merged := _merged_spellings(found.seen, fields)):
        # The first block shows, before the build starts, whether objects have both spellings after all.
        late, reach = late | merged, replace(reach, size=max(reach.size, 1))
        found = resolve(late)
    if fields.written:  # The head was read before it was known which objects carry their text.
        reach = replace(reach, size=max(reach.size, 1))
    # A new column can change what the spec's names mean, and with that what else is looked for.
    while True:
        absent = (
            []
            if reader.varying
            else [*(name for use in sure for name in use.resolve(found.seen) if name not in found.seen), *found.awaited]
        )
        opaque = found.fields is not None and found.fields.opaque
        wider = widened_types(reader, replace(found, opaque=opaque), files, absent, reach, limit)
        late |= wider
        known, found = found, resolve(late) if wider else found
        if found.required == known.required:
            break
    _check_declared(found)
    return replace(_with_fields_in_order(found), uuids=reader.uuids(files))


def field_use(
    seen: ColumnTypes, prefix: str, keys: Sequence[ColumnUse], steps: Sequence[Step], features: Sequence[ColumnUse]
) -> FieldUse:
    """Return how a source's columns and nested fields are used.

    Args:
        seen: The source's types.
        prefix: What the steps put before its columns' names.
        keys: The columns that are compared or hashed before the first step.
    """
    graph, trace = ColumnGraph(steps, Header.of_types(seen, prefix)), FieldTrace()
    for use in keys:
        trace.read(paths := graph.column(use.text, 0).paths)
        trace.use_whole(paths)
    for node in graph.nodes:
        trace.add(node.fields)
    read_by_steps = {path[0] for path in trace.named}
    for column in graph.resolve(features):
        trace.read(column.paths)
    opaque = bool(graph.functions)
    batches_meet = opaque or any(node.shuffles or node.joins for node in graph.nodes)
    loose = frozenset() if batches_meet else frozenset(seen.keys() - read_by_steps)
    return FieldUse(frozenset(trace.named), frozenset(trace.whole), loose, opaque, written=frozenset(trace.written))


def _merged_spellings(seen: ColumnTypes, fields: FieldUse) -> ColumnTypes:
    merged = {name: with_one_spelling(kind, (name,), fields) for name, kind in seen.items() if kind is not None}
    return {name: kind for name, kind in merged.items() if kind != seen[name]}


def _typed_paths(path: FieldPath, kind: pa.DataType | None) -> Iterator[FieldPath]:
    if kind is None or pa.types.is_null(kind):
        return
    yield path
    if pa.types.is_struct(leaf_type(kind)):
        for field in leaf_type(kind):
            yield from _typed_paths((*path, field.name), field.type)


def _late_declared_columns(reader: Widening, read_plan: ReadPlan, files: Sequence[InputFile]) -> ColumnTypes:
    """Return the columns under `types` and `lists` that the first file lacks, as later files have them."""
    declared = [*read_plan.options.types, *read_plan.options.lists]
    read_plan = replace(read_plan, names=frozenset(declared))
    seen, _ = peek_columns(read_plan, files)
    absent = [name for name in declared if name not in seen]
    return widened_types(reader, replace(read_plan, seen=seen), files, absent, HEAD, None)


def _check_declared(read_plan: ReadPlan) -> None:
    """Refuse a name under `types` that is no key of the rows, but spells a path into their objects."""
    seen = read_plan.seen
    for name in read_plan.options.types:
        outer = seen.get(name.partition(".")[0])
        if seen[name] == pa.null() and outer is not None and pa.types.is_struct(leaf_type(outer)):
            raise SpecError(
                f"`types` cannot name a nested field, and no row has the key {name!r}; "
                f"convert the field where it is used, as in `derive: {{value: {name}::BIGINT}}`",
                (*read_plan.at, "types", name),
            )


def _with_fields_in_order(read_plan: ReadPlan) -> ReadPlan:
    assert read_plan.fields is not None
    with located(*read_plan.at):
        seen = {name: with_meant_fields_first(kind, (name,), read_plan.fields) for name, kind in read_plan.seen.items()}
    return replace(read_plan, seen=dict(seen))
