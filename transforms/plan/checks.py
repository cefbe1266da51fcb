"""Some faults of a spec show before any work: by following its columns, and by running it on no rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.manifest import FeatureInfo, LossInfo
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.plan.sources import feature_uses
from recordmill.transforms.records.builder import encode_batch
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.column import KnownColumns, Lineage
from recordmill.transforms.steps.base.running import apply_step, exchange_in_memory, with_neighbours
from recordmill.transforms.steps.base.step import Branch, Context, Step


def trace_columns(
    spec: Spec, steps: Sequence[Step], source: Branch
) -> tuple[Branch, list[Step], dict[str, FeatureInfo]]:
    """Check every name that the spec reads, as far as the columns are known.

    Return the source and the steps as they are to run, and the features.
    """
    columns = KnownColumns(source.read_plan)
    if source.members:
        source = replace(source, members=_trace_members(source.members, columns))
    traced = trace_steps(steps, columns)
    if columns.complete:
        for use in feature_uses(spec):
            use.check(columns)
    lineages = {name: columns.get(spec.column_of(name), Lineage()) for name in spec.all_features}
    return source, traced, {name: _describe(spec, name, lineages) for name in lineages}


def trace_steps(steps: Sequence[Step], columns: KnownColumns) -> list[Step]:
    """Return the steps as they are to run, and leave in `columns` what is known after them."""
    traced = []
    for step in steps:
        if columns.complete:
            for use in step.reads:
                use.check(columns)
        with located(*step.at):
            traced.append(step.traced(columns))
    return traced


def _trace_members(members: Sequence[Branch], united: KnownColumns) -> tuple[Branch, ...]:
    """Trace the steps of each source, and tell `united` what is known of its columns in all of them."""
    known = [KnownColumns(member.read_plan) for member in members]
    traced = [
        replace(each, steps=tuple(trace_steps(each.steps, own))) for each, own in zip(members, known, strict=True)
    ]
    united.complete = all(own.complete for own in known)
    for name in united.keys() - {SOURCE_COLUMN}:
        found = [own[name] for own in known if name in own]
        united[name] = replace(
            united[name],
            untyped=any(each.untyped for each in found),
            derived=any(each.derived for each in found),
            image=bool(found) and all(each.image for each in found),
        )
    return tuple(traced)


def rehearse(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan, analyses: Mapping[str, Analysis]) -> Batch | None:
    """Run the steps and the encoder on a batch without rows, and return it, as far as the columns' types are known."""
    if not is_typed(read_plan):
        return None
    artifacts = {name: analysis.finish([]) for name, analysis in analyses.items()}
    if (batch := rehearse_steps(steps, Batch.empty(read_plan.seen), artifacts)) is not None:
        list(encode_batch(batch, spec, RowCounter()))
    return batch


def without_false_ids(spec: Spec, features: dict[str, FeatureInfo], rehearsed: Batch | None) -> dict[str, FeatureInfo]:
    """Take the vocabulary from features that SQL made text of. Only types tell whether `||` joins lists or digits."""

    def is_text(name: str) -> bool:
        if rehearsed is None:
            return spec.all_features[name].value_type in ("string", "bytes")
        return "string" in str(rehearsed.column(spec.column_of(name)).type)

    derived = (name for name, info in features.items() if info.vocabulary and not info.ids)
    false = (name for name in derived if not spec.all_features[name].vocabulary and is_text(name))
    return features | {name: features[name].model_copy(update={"vocabulary": None}) for name in false}


def rehearse_steps(steps: Sequence[Step], batch: Batch, artifacts: Mapping[str, Any] | None = None) -> Batch | None:
    """Return a batch without rows as the steps leave it, or None if one of them hides the types."""
    context = Context(RowCounter(), artifacts or {})
    for step in with_neighbours(steps):
        if step.opaque or (step.branch and not is_typed(step.branch.read_plan)):
            return None
        if step.branch:
            context.state[step.stage] = step.gather([])
        if step.exchanges and not step.branch:
            [batch] = exchange_in_memory(step, [batch], context)
        else:
            [batch] = apply_step(step, batch, context)
        if not step.typed:
            return None
    return batch


def is_typed(read_plan: ReadPlan) -> bool:
    """Return whether the first rows showed the type of every column that is used."""
    kinds = read_plan.seen
    if not kinds or None in kinds.values():
        return False
    return not any("null" in str(kinds[name]) for name in read_plan.required)


def _describe(spec: Spec, name: str, lineages: Mapping[str, Lineage]) -> FeatureInfo:
    feature, lineage = spec.all_features[name], lineages[name]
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
        loss=_loss_info(lineage, lineages),
        image=lineage.image and feature.type in ("bytes", "string"),
    )


def _loss_info(lineage: Lineage, features: Mapping[str, Lineage]) -> LossInfo | None:
    """Name the feature whose ids a loss column runs beside, if the record has one."""
    loss = lineage.loss
    if loss is None or loss.ids is None or loss.form not in ("mask", "labels"):
        return None
    beside = (name for name, other in features.items() if other.ids == loss.ids)
    return next((LossInfo(form=loss.form, of=name) for name in beside), None)
