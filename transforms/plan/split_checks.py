"""Refusing the specs whose held-out rows would reach training, or whose rows would move between splits."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.split_key import SplitKey, artifacts_behind, normalizes
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import RowEffect, Step


def check_key(spec: Spec, key: SplitKey, history: History, analyses: Mapping[str, Analysis]) -> None:
    """Refuse a key that can part rows which belong together, or that new data can change."""
    for name in artifacts_behind(key, history):
        if analyses[name].gives_ids and analyses[name].is_refitted and spec.fitted_from is None:
            raise SpecError(
                f"the splits depend on ids of {name}, which new data can change, so rows would move between splits; "
                "decide them from the text, or give the vocabulary `stable: true`",
                ("splits",),
            )
    by_hash = spec.splits and spec.splits.fractions
    for index, step in enumerate(history.steps[: key.place]):
        parts_windows = _cuts_overlapping_texts(spec, step) and any(step in history.makers(c)[0] for c in key.columns)
        if (parts_windows and not key.is_default) or (step.overlaps and not _follows_from_key(key, history, index)):
            raise SpecError(
                f"the splits are decided after {step.stage.name}, so what its windows share could be in several of "
                "them; derive what decides the splits before that step"
                + (f", or set `splits.key: [{', '.join(step.key)}]`" if step.key and by_hash else ""),
                ("splits",),
            )
    if key.is_default:
        _check_later_groups(spec, key, history)


def refusing_fan_outs(spec: Spec, key: SplitKey, steps: Sequence[Step]) -> Iterator[Step]:
    """Refuse a default key after a fan-out. Whether a join or a function fans out shows only as it runs."""
    for index, step in enumerate(steps):
        if key.is_default and index < key.place and step.effect is RowEffect.MORE:
            message = f"the rows that {step.stage.name} makes of one row could be in several splits, {_advice(key)}"
            if step.reshapes:
                raise SpecError(message, ("splits",))
            step = step.replaced(error_if_rows_added=spec.origin.describe(("splits",), message))
        yield step


def check_splits_come_first(spec: Spec, steps: Sequence[Step], analyses: Mapping[str, Analysis]) -> None:
    """Refuse a step that needs the splits, or is fitted on some of them, before the rows have theirs."""
    early = steps[: max((index for index, step in enumerate(steps) if step.assigns_splits), default=0)]
    for step in early:
        if step.needs_splits:
            raise SpecError("the rows have no splits yet here; make the columns that decide them first", step.at)
    for step in early:
        if name := _fit_on_some_splits(step, analyses):
            deciding = [each for each in early if each.at[0] == "steps" and _changes_columns(each)][-1]
            subject = name if name == step.stage.name else f"{name}, in {step.stage.name},"
            raise SpecError(
                f"{subject} would be fitted on held-out rows, since the splits are decided only after "
                f"{deciding.stage.name}; make the columns that decide them first, or set `splits.fit_on: all`",
                step.at,
            )
    if _has_equal_folds(spec):
        for name in filter(None, (_fit_on_some_splits(step, analyses) for step in steps)):
            raise SpecError(
                f"no split is named train, and {name} would be fitted on the fold {spec.split_names[0]} alone; "
                f"set `splits.fit_on: all`, or list the splits to fit on, as in `fit_on: [{spec.split_names[0]}]`",
                ("splits",),
            )


def _fit_on_some_splits(step: Step, analyses: Mapping[str, Analysis]) -> str | None:
    return next((each.analysis for each in step.observations if analyses[each.analysis].splits), None)


def _changes_columns(step: Step) -> bool:
    return bool(step.writes or step.reshapes or step.opaque or step.second_source)


def _has_equal_folds(spec: Spec) -> bool:
    """Return whether nothing sets the first split apart: neither its fraction nor, without those, its name."""
    if "train" in spec.split_names or (spec.splits and spec.splits.fit_on):
        return False
    if spec.splits and spec.splits.fractions:
        first, *others = spec.splits.fractions.values()
        return any(math.isclose(first, other, rel_tol=0.05) for other in others)
    stem, *stems = (re.sub(r"\d+", "", name) for name in spec.split_names)
    return stem in stems


def _cuts_overlapping_texts(spec: Spec, step: Step) -> bool:
    options = spec.steps[int(step.at[1])].tokenize
    return bool(options and options.every and options.max_length and options.every < options.max_length)


def _follows_from_key(key: SplitKey, history: History, index: int) -> bool:
    """Return whether the split key is made only of the key of the step at `index`."""
    own = {history.origin(Column(name, index)) for name in history.steps[index].key}
    return all(
        history.origin(Column(name, index)) in own
        for column in key.columns
        for name in history.makers(column, since=index)[1]
    )


def _check_later_groups(spec: Spec, key: SplitKey, history: History) -> None:
    origins = {history.origin(column) for column in key.columns}
    for index, step in enumerate(history.steps):
        if index < key.place or step.effect is not RowEffect.MERGED or not step.key:
            continue
        columns = [Column(name, index) for name in step.key]
        is_covered = origins and origins <= set(map(history.origin, columns))
        if not is_covered or _are_merged_by_ids(spec, columns, key, history):
            raise SpecError(
                f"{step.stage.name} works within each split, and rows with the same {', '.join(step.key)} could be in "
                f"several splits, {_advice(key)}",
                ("splits",),
            )


def _advice(key: SplitKey) -> str:
    default = ", ".join(column.name for column in key.columns) or "the source's row"
    return f"because `splits.key` is not set and defaults to {default}; set it to the column that must stay together"


def _are_merged_by_ids(spec: Spec, columns: list[Column], key: SplitKey, history: History) -> bool:
    """Return whether a key is compared as ids but hashed as text, where different texts give the same ids."""
    is_normalized = any(part.normalized_by for part in key.parts)
    for column in columns:
        index = history.ids_step(column)
        ids = history.steps[index].ids_of() if index is not None and index >= key.place else None
        if ids and (not ids.whole or (normalizes(spec.vocabularies[ids.vocabulary]) and not is_normalized)):
            return True
    return False
