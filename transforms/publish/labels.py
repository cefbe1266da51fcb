"""Compare the labels of the held-out splits with those of the training split."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from recordmill.schemas.errors import CheckError, excerpt
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.comparison import Snapshot
from recordmill.transforms.stats.collector import CATEGORIES, Key
from recordmill.transforms.text.labels import MOST_LABELS, bare_labels, kind_by_name

_FEW_LABELS, _RECORDS_A_LABEL, _SHOWN = 100, 20, 5


@dataclass(frozen=True)
class NewLabels:
    """The values of a feature that only held-out splits have."""

    feature: str
    column: str
    vocabulary: str | None
    is_named_label: bool
    known: list[Any]
    """The values of the training split."""
    new: list[Any]
    splits: list[str]
    depth: int
    """How many levels of lists the feature has."""


def new_labels(
    spec: Spec,
    version: Snapshot,
    described: Mapping[Key, dict[str, Any]],
    respellings: Collection[tuple[str, int, str]],
) -> Iterator[NewLabels]:
    """Yield the features that may be labels and have values that training lacks. New users and words are expected."""
    for name, feature in spec.all_features.items():
        values = {
            split: described[index, "features", name].get(CATEGORIES)
            for index, split in enumerate(spec.split_names)
            if (index, "features", name) in described
        }
        known = set(values.get(spec.split_names[spec.training_split]) or ())
        if not known or None in values.values():
            continue
        new = {split: set(found or ()) - known - {_hashable(feature.default)} for split, found in values.items()}
        info = version.manifest.all_features[name]
        column = info.ids.column if info.ids else feature.from_ or name
        kind = kind_by_name(column, info.vocabulary or "", name)
        if info.vocabulary is None:
            may_be_label = kind == "label"
        else:
            is_key = spec.splits is not None and column in (*(spec.splits.key or ()), spec.splits.column)
            is_whole = spec.vocabularies[info.vocabulary].tokenizer is None
            may_be_label = is_whole and (kind == "label" or (kind is None and not is_key))
        unknown = _respelled(spec, version, info.ids.to, respellings, kind == "label") if info.ids else {}
        new = {split: found | unknown.get(split, set()) for split, found in new.items()}
        if may_be_label and any(new.values()):
            tokens = version.tokens.get(info.vocabulary or "", [])
            old, added = (_spelled(ids, tokens) for ids in (known, set().union(*new.values())))
            splits = [split for split, found in new.items() if found]
            depth = len(feature.shape) + (name not in spec.features)
            yield NewLabels(name, column, info.vocabulary, kind == "label", old, added, splits, depth)


def _respelled(
    spec: Spec, version: Snapshot, column: str, respellings: Collection[tuple[str, int, str]], is_named_label: bool
) -> dict[str, set[str]]:
    """Return, by split, the values behind a column's unknown ids that training has only in another spelling."""
    found = {
        name: {value for ids, split, value in respellings if (ids, split) == (column, index)}
        for index, name in enumerate(spec.split_names)
    }
    training = spec.split_names[spec.training_split]
    counted = version.statistics.splits[training].tokenized.get(column)
    if not is_named_label and counted and counted.unknown_share:
        return {}  # Training has a tail of rare values, and may have any number of them.
    return {name: values - found[training] for name, values in found.items()}


def check_spelling(spec: Spec, labels: NewLabels) -> None:
    """Refuse a new label that is a training label in another spelling, unless the spec lists both."""
    if labels.vocabulary and not spec.vocabularies[labels.vocabulary].counted:
        return
    if not labels.is_named_label and len(labels.known) > MOST_LABELS:
        return
    known = {bare: label for label, bare in _with_bare(labels.known) if re.search(r"[^\W_]", bare)}
    pairs = [(label, known[bare]) for label, bare in _with_bare(labels.new) if bare in known]
    if not pairs:
        return
    shown = _some([f"{excerpt(new, 40)} for {excerpt(old, 40)}" for new, old in pairs])
    accept = (
        f"list them all under vocabularies.{labels.vocabulary}.tokens"
        if labels.vocabulary
        else "`lookup` them in a vocabulary that lists its `tokens`"
    )
    column = labels.column if labels.column.isidentifier() else '"' + labels.column.replace('"', '""') + '"'
    sql = _respelling(column, labels.depth, pairs)
    if labels.depth:  # YAML would take a lambda's colon for its own.
        sql = f"|-\n        {sql}"
    raise CheckError(
        f"the feature {labels.feature} has labels in {', '.join(labels.splits)} that "
        f"{spec.split_names[spec.training_split]} spells in another way: {shown}. Nothing was published.\n"
        f"If they are the same, spell them alike {'before the `lookup`' if labels.vocabulary else 'in a last step'}, "
        f"as in\n  - derive:\n      {column}: {sql}\n"
        f"If they differ, {accept}."
    )


def _respelling(value: str, depth: int, pairs: list[tuple[Any, Any]]) -> str:
    """Return SQL that gives both labels of each pair one spelling."""
    if depth:
        return f"list_transform({value}, lambda x{depth}: {_respelling(f'x{depth}', depth - 1, pairs)})"
    if all(len({str(label).strip(" .\"'").lower() for label in pair}) == 1 for pair in pairs):
        return f"lower(trim({value}, ' .\"'''))"
    return rf"""lower(rtrim(regexp_replace({value}, '[\s\pZ"''`‘’“”]', '', 'g'), '.'))"""


def unlearnable_warnings(spec: Spec, version: Snapshot, found: Iterable[NewLabels]) -> Iterator[str]:
    """Yield a warning for each feature whose values are classes, since a model cannot learn the new ones."""
    training = spec.split_names[spec.training_split]
    for labels in found:
        is_few = len(labels.known) + len(labels.new) <= _FEW_LABELS
        values = version.statistics.splits[training].features[labels.feature].values
        if labels.is_named_label:
            are_classes = is_few or labels.vocabulary is not None
        else:
            are_classes = is_few and values >= _RECORDS_A_LABEL * len(labels.known)
        if are_classes:
            yield (
                f"the feature {labels.feature} has labels that occur only outside {training}, so a model cannot "
                f"learn them: {_some([excerpt(label, 40) for label in labels.new])} in {', '.join(labels.splits)}"
            )


def _hashable(default: Any) -> Any:
    return None if isinstance(default, list) else default


def _spelled(values: set[Any], tokens: list[str]) -> list[Any]:
    ordered = sorted(values, key=lambda each: (isinstance(each, str), each))
    return [tokens[each] if isinstance(each, int) and 0 <= each < len(tokens) else each for each in ordered]


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_SHOWN]) + (f" and {len(texts) - _SHOWN:,} more" if len(texts) > _SHOWN else "")


def _with_bare(labels: list[Any]) -> Iterator[tuple[Any, str]]:
    return zip(labels, bare_labels(pa.array(map(str, labels), pa.string())).to_pylist(), strict=True)
