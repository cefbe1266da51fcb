"""These warnings say where rows that belong together may land in different splits, or may move between them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count, Counts
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.split_key import SplitKey, artifacts_behind, normalizes
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.step import RowEffect


@dataclass(frozen=True)
class PlanWarning:
    message: str
    if_rows_added_by: Stage | None = None
    """The warning holds only if this stage turns out to add rows."""


def warnings_that_hold(warnings: Iterable[PlanWarning], counts: Counts) -> list[str]:
    """Return the plan's warnings that the counts of the last pass bear out, and those that arose during that pass."""
    held = [each for each in warnings if not each.if_rows_added_by or counts.rows[each.if_rows_added_by, Count.ADDED]]
    tallied = {f"{before}{number:,}{after}" for (before, after), number in counts.tallies.items() if number}
    return [each.message for each in held] + sorted(counts.warnings | tallied) + list(_differing_types(counts))


def _differing_types(counts: Counts) -> Iterator[str]:
    for name, pairs in groupby(sorted(counts.own_types), key=lambda pair: pair[0]):
        first, *others = (kind for _, kind in pairs)
        if others:
            yield (
                f"{name} holds {first} in some of the input and {' or '.join(others)} elsewhere, and the steps see "
                "each as it is; the source's `types` can give a column one type"
            )


def split_warnings(
    spec: Spec, key: SplitKey, history: History, analyses: Mapping[str, Analysis]
) -> Iterator[PlanWarning]:
    for name in dict.fromkeys(artifacts_behind(key, history)):
        if analyses[name].gives_ids and analyses[name].is_refitted:
            yield PlanWarning(
                f"the splits depend on ids of {name}, which new data can change, so rows may move between splits; "
                "decide them from the text, or make the vocabulary `stable`"
            )
    origins = {history.origin(column) for column in key.columns}
    for index, step in enumerate(history.steps[: key.place]):
        if step.overlaps and not origins <= {history.origin(Column(name, index)) for name in step.key}:
            yield PlanWarning(
                f"the splits are decided after {step.stage.name}, so rows that it repeats can be in several of them; "
                "derive what decides the splits first"
            )
    if key.is_default:
        yield from _leaks_of_default_key(spec, key, history)


def _leaks_of_default_key(spec: Spec, key: SplitKey, history: History) -> Iterator[PlanWarning]:
    default = ", ".join(column.name for column in key.columns) or "the source's whole row"
    advice = f"because `splits.key` is not set and defaults to {default}; set it to what must stay together"
    origins = {history.origin(column) for column in key.columns}
    for index, step in enumerate(history.steps):
        name, columns = step.stage.name, [Column(each, index) for each in step.key]
        if index < key.place and step.effect is RowEffect.MORE:
            yield PlanWarning(f"the rows that {name} makes of one row can be in several splits, {advice}", step.stage)
        if index < key.place or not columns:
            continue
        is_covered = origins and origins <= set(map(history.origin, columns))
        if not is_covered or _are_merged_by_ids(spec, columns, key, history):
            yield PlanWarning(
                f"{name} works within each split, and rows with the same {', '.join(step.key)} can be in several "
                f"splits, {advice}"
            )


def _are_merged_by_ids(spec: Spec, columns: list[Column], key: SplitKey, history: History) -> bool:
    """Return whether a key is compared as ids but hashed as text, where different texts give the same ids."""
    is_normalized = any(part.normalized_by for part in key.parts)
    for column in columns:
        index = history.ids_step(column)
        ids = history.steps[index].ids_of() if index is not None and index >= key.place else None
        if ids and (not ids.whole or (normalizes(spec.vocabularies[ids.vocabulary]) and not is_normalized)):
            return True
    return False
