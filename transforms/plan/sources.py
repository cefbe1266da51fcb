"""Each source is settled here: which of its columns the steps and features need, and with which types."""

from collections.abc import Sequence
from dataclasses import replace

from recordmill.schemas.sources import TextSource, TfrecordSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.plan.expected import expected_columns, expected_fields
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.plan.source_types import field_use, settle_types
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.fields import FieldUse
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan
from recordmill.transforms.sources.source import reader_for
from recordmill.transforms.sources.tasks import plan_tasks
from recordmill.transforms.sources.widening import HEAD, Reach
from recordmill.transforms.steps.base.step import Branch, SecondSource, Step
from recordmill.transforms.steps.split_names import SPLIT_COLUMN


def feature_uses(spec: Spec) -> list[ColumnUse]:
    return [ColumnUse.column(spec.column_of(name), *spec.place_of(name)) for name in spec.all_features]


def split_uses(spec: Spec) -> list[ColumnUse]:
    splits = spec.splits
    if splits is None:
        return []
    if splits.column is not None:
        return [ColumnUse.column(splits.column, "splits", "column")]
    return [ColumnUse.column(name, "splits", "key") for name in splits.key or ()]


def settle_source(
    spec: Spec,
    steps: Sequence[Step],
    files: Sequence[InputFile],
    limit: int | None,
    reach: Reach = HEAD,
    start: ReadPlan | None = None,
) -> Branch:
    """Return the branch of `spec.source`, as yet without steps. `start` has the place and stage of one of several."""
    sure, possible = unmet_uses(spec, steps)
    read_plan = replace(start or ReadPlan(None), options=spec.source, limits=spec.limits, depths=_depths(spec, steps))
    read_plan = replace(read_plan, types=_types(spec, read_plan, steps, ""))

    def fields_in(seen: ColumnTypes) -> FieldUse:
        fields = field_use(seen, "", split_uses(spec), steps, feature_uses(spec))
        return replace(fields, loose=frozenset()) if spec.sources else fields  # The sources' types must agree.

    read_plan = settle_types(read_plan, files, sure, possible, fields_in, reach, limit)
    read_plan = _expecting(read_plan, expected_columns(spec, steps, [*sure, *possible], read_plan.seen))
    read_plan = _with_sql_needs(read_plan, spec, steps, [*sure, *possible], "")
    return Branch(read_plan, tuple(files), plan_tasks(read_plan, files, limit))


def with_branches(spec: Spec, steps: Sequence[Step], inputs: Inputs, reach: Reach = HEAD) -> list[Step]:
    """Return the steps, each with its second source settled if it has one."""
    settled = list(steps)
    for index, step in enumerate(steps):
        if not (step.second_source or step.looks_up):
            continue
        files = inputs.joined[int(step.at[1])]
        if step.second_source:
            read_plan = _settle_second_source(spec, step.second_source, steps[index + 1 :], files, reach)
        elif step.looks_up:
            read_plan = _settle_looked_up(step.looks_up, files, reach)
        settled[index] = step.with_branch(Branch(read_plan, tuple(files), plan_tasks(read_plan, files)))
    return settled


def _settle_looked_up(source: SecondSource, files: Sequence[InputFile], reach: Reach) -> ReadPlan:
    def fields_in(seen: ColumnTypes) -> FieldUse:
        return replace(field_use(seen, "", source.reads, (), ()), loose=frozenset())

    types = source.read_plan.options.types
    if isinstance(source.read_plan.options, TfrecordSource):  # Its bytes do not say that they are text.
        types = {use.text: "string" for use in source.reads} | types
    read_plan = settle_types(replace(source.read_plan, types=types), files, source.reads, (), fields_in, reach)
    return _expecting(read_plan, {name for use in source.reads for name in use.resolve(read_plan.seen)})


def _settle_second_source(
    spec: Spec, source: SecondSource, later: Sequence[Step], files: Sequence[InputFile], reach: Reach
) -> ReadPlan:
    prefix = source.prefix
    possible = [
        replace(use, text=use.text.removeprefix(prefix), refs=tuple(ref.removeprefix(prefix) for ref in use.refs))
        for uses in unmet_uses(spec, later)
        for use in uses
        if any(name.startswith(prefix) for name in use.names)
    ]
    types = _types(spec, source.read_plan, later, prefix, source.reads)
    keys = [*(ColumnUse.column(prefix + use.text) for use in source.reads), *split_uses(spec)]

    def fields_in(seen: ColumnTypes) -> FieldUse:
        # All the rows of a second source meet in one table.
        return replace(field_use(seen, prefix, keys, later, feature_uses(spec)), loose=frozenset())

    read_plan = settle_types(replace(source.read_plan, types=types), files, source.reads, possible, fields_in, reach)
    uses = [*keys, *(use for uses in unmet_uses(spec, later) for use in uses)]
    expected = expected_columns(spec, later, uses, [prefix + name for name in read_plan.seen])
    read_plan = _with_sql_needs(read_plan, spec, later, uses, prefix)
    return _expecting(read_plan, {name for name in read_plan.seen if prefix + name in expected})


def _with_sql_needs(
    read_plan: ReadPlan, spec: Spec, steps: Sequence[Step], uses: Sequence[ColumnUse], prefix: str
) -> ReadPlan:
    """Return the plan with what the reader must watch for SQL: absent fields, and dots that a cast would misread."""
    cast: set[str] = set()
    if isinstance(read_plan.options, TextSource) and read_plan.options.decimal == ",":
        cast = {name.casefold() for use in uses for name in use.cast if name in use.refs}
    return replace(
        read_plan,
        expected_fields=expected_fields(spec, steps, read_plan.seen, prefix),
        cast=frozenset(
            name for name in read_plan.required - read_plan.types.keys() if (prefix + name).casefold() in cast
        ),
    )


def _expecting(read_plan: ReadPlan, names: set[str]) -> ReadPlan:
    """Return the plan with the columns that no file may lack.

    One under `types` is declared, and may be missing. In text it is there for its type alone, which every number needs.
    """
    expected = (read_plan.required & names).difference(() if reader_for(read_plan).untyped else read_plan.options.types)
    return replace(read_plan, expected=read_plan.expected | expected)


def column_types(spec: Spec, steps: Sequence[Step]) -> dict[str, str]:
    """Return the declared or lent type of each column of any source, by the name that the steps know it by."""
    types: dict[str, str] = {}
    for index, step in enumerate(steps):
        if source := step.second_source:
            theirs = _types(spec, source.read_plan, steps[index + 1 :], source.prefix, source.reads)
            types |= {source.prefix + name: kind for name, kind in theirs.items()}
    for options in [spec.source] if spec.source else spec.all_sources:
        types |= _types(spec, ReadPlan(options), steps, "")
    return types


def unmet_uses(spec: Spec, steps: Sequence[Step]) -> tuple[list[ColumnUse], list[ColumnUse]]:
    """Return what is read before any step has written it: where only the source can offer it, and where a step may."""
    sure: list[ColumnUse] = []
    possible: list[ColumnUse] = []
    written: set[str] = set()
    target = sure

    def note(uses: Sequence[ColumnUse]) -> None:
        for use in uses:
            if SPLIT_COLUMN in use.names:  # The plan makes this column unless the source has it.
                possible.append(ColumnUse.column(SPLIT_COLUMN, *use.at))
                use = replace(use, refs=tuple(name for name in use.refs if name != SPLIT_COLUMN))
            if use.text not in written:
                target.append(replace(use, refs=tuple(name for name in use.resolve(written) if name not in written)))

    for step in steps:
        note(step.reads)
        written.update(step.writes)
        if step.opaque or step.second_source:
            target = possible
    note([*feature_uses(spec), *split_uses(spec)])
    if spec.splits and spec.splits.stratify is not None:
        note([ColumnUse.column(spec.splits.stratify, "splits", "stratify")])
    return sure, possible


def _types(
    spec: Spec, read_plan: ReadPlan, steps: Sequence[Step], prefix: str, own_uses: Sequence[ColumnUse] = ()
) -> dict[str, str]:
    """Give a text column the type that is declared, or else that of the features that take it unchanged.

    A feature must not round what the steps and the splits see, so float32 is lent only where none of them looks.
    """
    written = {name for step in steps for name in step.writes}
    uses = [*split_uses(spec), *(use for step in steps for use in step.reads)]
    read = {name.casefold() for use in uses for name in use.names} | {
        (prefix + use.text).casefold() for use in own_uses
    }
    all_are_read = any(step.opaque for step in steps) or (spec.splits is not None and not split_uses(spec))
    lent: dict[str, set[str]] = {}
    for name, feature in spec.all_features.items():
        column = spec.column_of(name)
        # A TFRecord's numbers have types of their own, but its bytes do not say whether they are text.
        as_text = isinstance(read_plan.options, TfrecordSource) and feature.value_type == "string"
        if (
            (as_text or isinstance(read_plan.options, TextSource))
            and column not in written
            and column.startswith(prefix)
        ):
            kind = "string" if feature.value_type == "bytes" else feature.value_type
            if kind == "float32" and (all_are_read or column.casefold() in read):
                kind = "float64"
            lent.setdefault(column.removeprefix(prefix), set()).add(kind)
    # Where features disagree the column stays text, and each parses it for itself.
    return {column: kinds.pop() for column, kinds in lent.items() if len(kinds) == 1} | read_plan.options.types


def _depths(spec: Spec, steps: Sequence[Step]) -> dict[str, int]:
    """Follow the features' shapes back to the source, as far as the steps leave no doubt. A TFRecord cannot say."""
    depths: dict[str, int] = {}
    for name, feature in spec.all_features.items():
        column = spec.column_of(name)
        depths[column] = max(depths.get(column, 0), (name not in spec.features) + len(feature.shape))
    for step in reversed(steps):
        depths = step.depths_before(depths)
    return depths
