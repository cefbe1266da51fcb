"""What the steps and features need from each source: its columns and their types."""

from collections.abc import Sequence
from dataclasses import replace

from recordmill.schemas.sources import TextSource, TfrecordSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.plan.depths import column_depths
from recordmill.transforms.read.columns import ColumnUse, settle_columns
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.steps.join import Join
from recordmill.transforms.steps.step import Step


def feature_wants(spec: Spec) -> list[ColumnUse]:
    return [ColumnUse.column(spec.column_of(name), *spec.place_of(name)) for name in spec.all_features]


def split_wants(spec: Spec) -> list[ColumnUse]:
    splits = spec.splits
    if splits is not None and splits.column is not None:
        return [ColumnUse.column(splits.column, "splits", "column")]
    return [ColumnUse.column(name, "splits", "key") for name in (splits and splits.key) or ()]


def settle_source(spec: Spec, steps: Sequence[Step], files: Sequence[InputFile]) -> ReadPlan:
    sure, possible = _unmet_wants(spec, steps)
    read_plan = ReadPlan(spec.source, limits=spec.limits, depths=column_depths(spec, steps))
    return settle_columns(replace(read_plan, types=_types(spec, read_plan, steps, "")), files, sure, possible)


def settle_join(spec: Spec, join: Join, later: Sequence[Step], files: Sequence[InputFile]) -> ReadPlan:
    """The reading of a join's source. `later` are the steps after it."""
    prefix = join.options.prefix
    keys = [ColumnUse.column(name, *join.at, "key") for name in join.options.key.values()]
    possible = [
        replace(want, text=want.text.removeprefix(prefix), refs=tuple(ref.removeprefix(prefix) for ref in want.refs))
        for wants in _unmet_wants(spec, later)
        for want in wants
        if any(name.startswith(prefix) for name in want.names)
    ]
    return settle_columns(
        replace(join.read_plan, types=_types(spec, join.read_plan, later, prefix)), files, keys, possible
    )


def _unmet_wants(spec: Spec, steps: Sequence[Step]) -> tuple[list[ColumnUse], list[ColumnUse]]:
    """What is read before any step has written it: where only the source can offer it, and where a step may."""
    sure: list[ColumnUse] = []
    possible: list[ColumnUse] = []
    made: set[str] = set()
    target = sure

    def note(wants: Sequence[ColumnUse]) -> None:
        for want in wants:
            if want.text not in made:
                target.append(replace(want, refs=tuple(name for name in want.resolve(made) if name not in made)))

    for step in steps:
        note(step.wants)
        made.update(step.writes)
        target = possible if step.opaque or isinstance(step, Join) else target
    note([*feature_wants(spec), *split_wants(spec)])
    return sure, possible


def _types(spec: Spec, read_plan: ReadPlan, steps: Sequence[Step], prefix: str) -> dict[str, str]:
    """A text column has the type that is declared, or else that of the features that take it unchanged."""
    taken: dict[str, set[str]] = {}
    written = {name for step in steps for name in step.writes}
    keys = {want.text for want in [*split_wants(spec), *(w for step in steps if step.exchanges for w in step.wants)]}
    whole_row = spec.splits is not None and not split_wants(spec)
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
            # As float32, close keys would be equal, and a feature would change the order, groups or splits.
            kind = "float64" if kind == "float32" and (whole_row or column in keys) else kind
            taken.setdefault(column.removeprefix(prefix), set()).add(kind)
    # Where features disagree the column stays text, and each parses it for itself.
    return {column: kinds.pop() for column, kinds in taken.items() if len(kinds) == 1} | read_plan.options.types
