"""What a version records about its splits, so that the next build can tell whether rows may have moved."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from recordmill.schemas.sources import JsonSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.sources import column_types, feature_uses, split_uses, unmet_uses
from recordmill.transforms.plan.split_key import SplitKey, tokenized_columns, tokenized_fields
from recordmill.transforms.plan.used_fields import fields_behind, steps_behind
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step
from recordmill.transforms.steps.internal.sample_rows import SampleResults, SampleRows, UsedValues
from recordmill.transforms.steps.internal.splits import placeless_columns

_Type: TypeAlias = pa.DataType | str | None


@dataclass(frozen=True)
class SplitIdentity:
    columns: str = ""
    """A digest of the sampled columns' names and types. Samples can be compared only if theirs are equal."""
    key: str = ""
    """A digest of the key's columns and of the steps that make them."""
    hashed_differently_by: tuple[str, ...] = ()
    """The releases without a row sample under which this key gave other splits."""


def sampling_steps(spec: Spec, steps: Sequence[Step], seen: ColumnTypes) -> list[SampleRows]:
    """Return the step that hashes the source's rows, and any that hashes them again after the last function."""
    if len(spec.split_names) == 1:
        return []
    last = max((index for index, step in enumerate(steps) if step.opaque), default=None)
    if last is None:
        return [SampleRows(*_used_values(spec, steps, seen))]
    everything = UsedValues(has_all_columns=True)
    sampling = [SampleRows(everything, everything)]
    if not any(step.effect is RowEffect.MERGED for step in steps[:last]):  # A merged row is many of the source's.
        sampling.append(SampleResults(*_used_values(spec, steps[last + 1 :], {})))
    return sampling


def _used_values(spec: Spec, steps: Sequence[Step], seen: ColumnTypes) -> tuple[UsedValues, UsedValues]:
    """Return what the records are made from, and all that the steps and features use."""
    features, unsplit = feature_uses(spec), spec.model_copy(update={"splits": None})

    def used_by(some: Sequence[Step]) -> UsedValues:
        sure, possible = unmet_uses(unsplit, some)
        return UsedValues((*sure, *possible), fields_behind(seen, (some, features)))

    return used_by(steps_behind(steps, [*features, *split_uses(spec)])), used_by(steps)


def split_identity(
    spec: Spec, key: SplitKey, history: History, source: Branch, sampling: Sequence[SampleRows]
) -> SplitIdentity:
    if not sampling:
        return SplitIdentity()
    types = _types(spec, history, source.read_plan)
    sampled = []
    for values in (sampling[-1].content, sampling[-1].used):
        unseen = {name for use in values.uses for name in use.refs} if len(sampling) > 1 or not types else ()
        columns = values.columns_among({*types, *unseen})
        sampled.append(
            [(name.casefold(), _family(types.get(name)), values.fields.get(name.casefold())) for name in columns]
        )
    if not spec.divides_rows:
        return SplitIdentity(_digest(sampled))
    made, inputs = [], set()
    for column in key.hashed:
        makers, names = history.makers(column)
        # A key is hashed by value, so its type counts only if it is computed, rounded or parsed as a time.
        kinds = [_family(types.get(name)) for name in sorted(names)]
        made.append([step.describe() for step in makers] + [k for k in kinds if makers or k not in ("number", "text")])
        inputs |= names
    for member in source.members:
        own = History(member.steps[:-1], member.read_plan.seen)
        made += [[step.describe() for step in own.makers(Column(name, len(own.steps)))[0]] for name in sorted(inputs)]
    texts = set() if key.parts else tokenized_columns(spec, history, source.read_plan)
    if not key.parts:
        inputs = _whole_row(spec, source)
    fields = tokenized_fields(spec, history, source.read_plan) if texts else {}
    hashed = [sorted(name.strip().casefold() for name in each) for each in (inputs, texts)]
    changed = _releases_that_differ(spec, key, texts, {n: types.get(n) for n in inputs}, history, source.read_plan)
    return SplitIdentity(_digest(sampled), _digest([hashed, fields, made]), changed)


def _types(spec: Spec, history: History, read_plan: ReadPlan) -> dict[str, _Type]:
    """Return the type of each of the source's columns: the one that it is given, or else its own."""
    given = column_types(spec, history.steps)
    return {name: given.get(name, kind) for name, kind in read_plan.seen.items()}


def _type_name(kind: _Type) -> str:
    return str(leaf_type(kind) if isinstance(kind, pa.DataType) else kind)


def _family(kind: _Type) -> str:
    """Return one word for all the types whose equal values hash alike."""
    name = _type_name(kind)
    if name.startswith(("int", "uint", "float64", "double", "decimal", "bool")):
        return "number"
    if name.startswith(("float", "timestamp", "struct")):
        return name[:5]
    return "text"


def _whole_row(spec: Spec, source: Branch) -> set[str]:
    """Return the columns of a split by row. Of JSON, only the keys that the spec names are read."""
    read_plan = source.read_plan
    if source.members:
        return set()
    names = read_plan.required - read_plan.only_declared if isinstance(spec.source, JsonSource) else read_plan.seen
    return set(names) - placeless_columns(spec) - read_plan.from_places


def _releases_that_differ(
    spec: Spec, key: SplitKey, texts: set[str], types: Mapping[str, _Type], history: History, read_plan: ReadPlan
) -> tuple[str, ...]:
    """Return which of the releases 0.1.0 and 0.2.0 may have split otherwise. `types` are those of the key's inputs."""
    if spec.splits and spec.splits.column:
        return ()  # The column names the split, and nothing is hashed.
    kinds = [_type_name(kind) for kind in types.values()]
    has_dedupe = key.is_default and any(step.dedupe for step in spec.steps)
    has_new_default = bool(texts) and (has_dedupe or texts != types.keys() or isinstance(spec.source, JsonSource))
    has_new_default |= bool(texts and tokenized_fields(spec, history, read_plan))
    has_uuid = any(path[0] in types for path in read_plan.uuids)
    is_now_by_value = bool(key.parts) and any(
        kind in ("timestamp", "float") or kind.startswith("decimal") for kind in kinds
    )
    if has_new_default or has_uuid or is_now_by_value:
        return ("0.1.0", "0.2.0")
    was_typed_first = spec.decimal == "," or any(kind in ("float32", "timestamp") for kind in kinds)
    was_an_id = any(step.ids_of() and column.name in step.writes for step in history.steps for column in key.columns)
    return ("0.1.0",) if has_dedupe or was_typed_first or was_an_id else ()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
