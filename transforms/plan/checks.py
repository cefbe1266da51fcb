"""Some faults of a spec show before any work: by following its columns, and by running it on no rows."""

from collections.abc import Mapping, Sequence

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.manifest import FeatureInfo
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.plan.sources import feature_uses
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.lineage import KnownColumns, Lineage
from recordmill.transforms.steps.running import apply_step, merge, send
from recordmill.transforms.steps.step import Context, Step


def trace_columns(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan) -> tuple[list[Step], dict[str, FeatureInfo]]:
    """Check every name that the spec reads, as far as the columns are known. Return the steps and the features."""
    columns, traced = KnownColumns(read_plan), []
    for step in steps:
        if columns.complete:
            for use in step.reads:
                use.check(columns)
        with located(*step.at):
            traced.append(step.traced(columns))
    if columns.complete:
        for use in feature_uses(spec):
            use.check(columns)
    lineages = {name: columns.get(spec.column_of(name), Lineage()) for name in spec.all_features}
    return traced, {name: _describe(spec, name, lineage) for name, lineage in lineages.items()}


def rehearse(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan, analyses: Mapping[str, Analysis]) -> None:
    """Run the steps and the encoder on a batch without rows, as far as the columns' types are known."""
    if not _is_typed(read_plan):
        return
    context = Context(RowCounter(), {name: analysis.finish([]) for name, analysis in analyses.items()})
    batch = Batch.empty(read_plan.seen)
    for step in steps:
        if step.opaque or (step.branch and not _is_typed(step.branch.read_plan)):
            return
        if step.branch:
            context.state[step.stage] = step.gather([])
        if step.exchanges and not step.branch:
            [batch] = merge(step, Bucket.of(send(step, batch, context)), context)
        else:
            [batch] = apply_step(step, batch, context)
        if not step.typed:
            return
    list(encode_batch(batch, spec, context.counter))


def _is_typed(read_plan: ReadPlan) -> bool:
    """Return whether the first rows showed the type of every column that is used."""
    kinds = read_plan.seen
    if not kinds or None in kinds.values():
        return False
    return not any("null" in str(kinds[name]) for name in read_plan.required)


def _describe(spec: Spec, name: str, lineage: Lineage) -> FeatureInfo:
    feature = spec.all_features[name]
    tokenized = lineage.ids is not None and lineage.ids.step == "tokenize" and not lineage.exploded
    if tokenized and name in spec.features and not feature.shape:
        raise SpecError("tokenizing gives a list of ids; write {type: int64, shape: [-1]}", spec.place_of(name))
    vocabulary = feature.vocabulary or lineage.vocabulary
    return FeatureInfo(
        type="bytes" if feature.packed else feature.type,
        shape=feature.shape,
        optional=feature.optional,
        raw=feature.raw,
        quantize=feature.quantize,
        fill=lineage.fill if feature.fill is None and feature.value_type == "int64" else feature.stored_fill,
        vocabulary=vocabulary,
        ids=lineage.ids if vocabulary == lineage.vocabulary else None,
        image=lineage.image and feature.type in ("bytes", "string"),
    )
