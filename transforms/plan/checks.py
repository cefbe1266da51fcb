"""Faults of a spec that show before any work: by following its columns, and by running it on no rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.manifest import FeatureInfo
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.plan.sources import feature_wants
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.read.registry import reader_class
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.join import Join
from recordmill.transforms.steps.run import run_steps
from recordmill.transforms.steps.step import Context, Lineage, Step
from recordmill.transforms.text.vocabulary import Vocabulary


def trace_columns(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan) -> dict[str, FeatureInfo]:
    """Check every name that the spec reads, as far as the columns are known, and describe the features."""
    columns, known = _lineage(read_plan), bool(read_plan.seen)
    for step in steps:
        for want in step.wants if known else ():
            want.check(columns)
        with located(*step.at):
            step.trace(columns)
        if isinstance(step, Join):
            theirs = _lineage(step.read_plan)
            for name in step.options.key.values() if step.read_plan.seen else ():
                ColumnUse.column(name, *step.at, "key").check(theirs)
            for name, source in step.added_names(theirs, columns).items() if step.read_plan.seen else ():
                if name in columns and known:
                    raise step.clash(name)
                columns[name] = theirs[source]
            known &= bool(step.read_plan.seen)
        known &= not step.opaque
    for want in feature_wants(spec) if known else ():
        want.check(columns)
    return {name: _describe(spec, name, columns.get(spec.column_of(name), Lineage())) for name in spec.all_features}


def rehearse(spec: Spec, steps: Sequence[Step], read_plan: ReadPlan, vocabularies: Mapping[str, Vocabulary]) -> None:
    """Run the steps and the encoder on an empty batch, as far as the columns' types are known."""
    if not _typed(read_plan):
        return
    none = np.zeros(0, np.int64)
    batch = Batch({name: pa.nulls(0, kind) for name, kind in read_plan.seen.items()}, none, none)
    for step in steps:
        if step.opaque or (isinstance(step, Join) and not _typed(step.read_plan)):
            return
        context = Context(RowCounter(), vocabularies, {step.label: step.index([])} if isinstance(step, Join) else {})
        with located(*step.at):
            [batch] = step.apply(batch, context) if isinstance(step, Join) else run_steps([step], [batch], context)
        if not step.typed:
            return
    list(encode_batch(batch, spec, RowCounter()))


def _typed(read_plan: ReadPlan) -> bool:
    """Whether the first rows showed the type of every column that is used."""
    kinds = read_plan.seen
    return (
        bool(kinds)
        and None not in kinds.values()
        and not any("null" in str(kinds[name]) for name in read_plan.required)
    )


def _lineage(read_plan: ReadPlan) -> dict[str, Lineage]:
    untyped = reader_class(read_plan.options.format).untyped
    return {
        name: Lineage(untyped=untyped and name not in read_plan.types and name != FILE_COLUMN)
        for name in read_plan.seen or read_plan.names
    }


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
        vocabulary=vocabulary,
        ids=lineage.ids if vocabulary == lineage.vocabulary else None,
        image=lineage.image and feature.type in ("bytes", "string"),
    )
