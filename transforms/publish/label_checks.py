"""Checks that compare the labels of the held-out splits with those of the training split."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from recordmill.schemas.errors import CheckError, excerpt
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.comparison import Snapshot
from recordmill.transforms.dataset.diff import abbreviate_names
from recordmill.transforms.stats.collector import CATEGORIES, SummaryKey
from recordmill.transforms.text.labels import MAX_LABELS, guess_kind_from_name, normalize_labels

_MAX_CLASSES = 100
_MIN_VALUES_PER_CLASS = 20
"""With these limits, values count as classes even if the feature's name does not suggest a label."""


@dataclass(frozen=True)
class NewLabels:
    """The values of a feature that only held-out splits have."""

    feature: str
    column: str
    vocabulary: str | None
    is_named_label: bool
    """Whether the name of the feature, column or vocabulary suggests a label."""
    known: list[Any]
    """The values of the training split."""
    new: list[Any]
    splits: list[str]
    """The splits that have new values."""
    depth: int
    """How many levels of lists the feature has."""


def new_labels(
    spec: Spec,
    version: Snapshot,
    summaries: Mapping[SummaryKey, dict[str, Any]],
    respellings: Collection[tuple[str, int, str]],
) -> Iterator[NewLabels]:
    """Yield each feature that may be a label and has values that the training split lacks.

    Features such as user ids and words are skipped, since new values are normal there.

    Args:
        spec: The spec of the build.
        version: The version being built.
        summaries: The described statistics, by key.
        respellings: The id column, split index and text of unknown values that a vocabulary has in another spelling.
    """
    for name, feature in spec.all_features.items():
        values = {
            split: summaries[index, "features", name].get(CATEGORIES)
            for index, split in enumerate(spec.split_names)
            if (index, "features", name) in summaries
        }
        known = set(values.get(spec.split_names[spec.training_split]) or ())
        if not known or None in values.values():
            continue
        new = {split: set(found or ()) - known - {_hashable(feature.default)} for split, found in values.items()}
        info = version.manifest.all_features[name]
        column = info.ids.column if info.ids else feature.from_ or name
        kind = guess_kind_from_name(column, info.vocabulary or "", name)
        if info.vocabulary is None:
            may_be_label = kind == "label"
        else:
            is_key = spec.splits is not None and column in (*(spec.splits.key or ()), spec.splits.column)
            is_whole = spec.vocabularies[info.vocabulary].tokenizer is None
            may_be_label = is_whole and (kind == "label" or (kind is None and not is_key))
        unknown = _unknown_respellings(spec, version, info.ids.to, respellings, kind == "label") if info.ids else {}
        new = {split: found | unknown.get(split, set()) for split, found in new.items()}
        if may_be_label and any(new.values()):
            tokens = version.tokens.get(info.vocabulary or "", [])
            old, added = (_sorted_labels(ids, tokens) for ids in (known, set().union(*new.values())))
            splits = [split for split, found in new.items() if found]
            depth = len(feature.shape) + (name not in spec.features)
            yield NewLabels(name, column, info.vocabulary, kind == "label", old, added, splits, depth)


def _unknown_respellings(
    spec: Spec, version: Snapshot, column: str, respellings: Collection[tuple[str, int, str]], is_named_label: bool
) -> dict[str, set[str]]:
    """Return, by split, the values that got the unknown id although training has them in another spelling."""
    found = {
        name: {value for ids, split, value in respellings if (ids, split) == (column, index)}
        for index, name in enumerate(spec.split_names)
    }
    training = spec.split_names[spec.training_split]
    counted = version.statistics.splits[training].tokenized.get(column)
    if not is_named_label and counted and counted.unknown_share:
        return {}  # Training has unknown values too, so it may well contain these spellings.
    return {name: values - found[training] for name, values in found.items()}


def check_spelling(spec: Spec, labels: NewLabels) -> None:
    """Refuse a new label that is a training label in another spelling, unless the spec lists both."""
    if labels.vocabulary and not spec.vocabularies[labels.vocabulary].counted:
        return
    if not labels.is_named_label and len(labels.known) > MAX_LABELS:
        return
    known = {bare: label for label, bare in _with_normalized(labels.known) if re.search(r"[^\W_]", bare)}
    pairs = [(label, known[bare]) for label, bare in _with_normalized(labels.new) if bare in known]
    if not pairs:
        return
    shown = abbreviate_names([f"{excerpt(new, 40)} for {excerpt(old, 40)}" for new, old in pairs])
    accept = (
        f"list them all under vocabularies.{labels.vocabulary}.tokens"
        if labels.vocabulary
        else "`lookup` them in a vocabulary that lists its `tokens`"
    )
    column = labels.column if labels.column.isidentifier() else '"' + labels.column.replace('"', '""') + '"'
    sql = _respelling_sql(column, labels.depth, pairs)
    if labels.depth:  # A block scalar, since the lambda's colon would start a YAML mapping.
        sql = f"|-\n        {sql}"
    raise CheckError(
        f"the feature {labels.feature} has labels in {', '.join(labels.splits)} that "
        f"{spec.split_names[spec.training_split]} spells in another way: {shown}. Nothing was published.\n"
        f"If they are the same, spell them alike {'before the `lookup`' if labels.vocabulary else 'in a last step'}, "
        f"as in\n  - derive:\n      {column}: {sql}\n"
        f"If they differ, {accept}."
    )


def _respelling_sql(value: str, depth: int, pairs: list[tuple[Any, Any]]) -> str:
    """Return SQL that gives both labels of each pair the same spelling. `depth` is the nesting of lists."""
    if depth:
        return f"list_transform({value}, lambda x{depth}: {_respelling_sql(f'x{depth}', depth - 1, pairs)})"
    if all(len({str(label).strip(" .\"'").lower() for label in pair}) == 1 for pair in pairs):
        return f"lower(trim({value}, ' .\"'''))"
    return rf"""lower(rtrim(regexp_replace({value}, '[\s\pZ"''`‘’“”]', '', 'g'), '.'))"""


def unlearnable_warnings(spec: Spec, version: Snapshot, found: Iterable[NewLabels]) -> Iterator[str]:
    """Warn about classes that occur only in held-out splits, since a model cannot learn them."""
    training = spec.split_names[spec.training_split]
    for labels in found:
        is_few = len(labels.known) + len(labels.new) <= _MAX_CLASSES
        values = version.statistics.splits[training].features[labels.feature].values
        if labels.is_named_label:
            are_classes = is_few or labels.vocabulary is not None
        else:
            are_classes = is_few and values >= _MIN_VALUES_PER_CLASS * len(labels.known)
        if are_classes:
            shown = abbreviate_names([excerpt(label, 40) for label in labels.new])
            yield (
                f"the feature {labels.feature} has labels that occur only outside {training}, so a model cannot "
                f"learn them: {shown} in {', '.join(labels.splits)}"
            )


def _hashable(default: Any) -> Any:
    return None if isinstance(default, list) else default


def _sorted_labels(values: set[Any], tokens: list[str]) -> list[Any]:
    """Sort values, and replace each id with its token."""
    ordered = sorted(values, key=lambda each: (isinstance(each, str), each))
    return [tokens[each] if isinstance(each, int) and 0 <= each < len(tokens) else each for each in ordered]


def _with_normalized(labels: list[Any]) -> Iterator[tuple[Any, str]]:
    """Pair each label with its normalized spelling."""
    return zip(labels, normalize_labels(pa.array(map(str, labels), pa.string())).to_pylist(), strict=True)
