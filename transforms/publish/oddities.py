"""These warnings are about records that the spec allows, but that are probably not what was meant."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recordmill.schemas.errors import excerpt
from recordmill.schemas.features import Feature
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import FeatureStatistics
from recordmill.transforms.dataset.comparison import Snapshot
from recordmill.transforms.stats.collector import CATEGORIES, Key
from recordmill.transforms.stats.labels import kind_by_name

_FEW_LABELS, _RECORDS_A_LABEL, _SHOWN = 100, 20, 5
_NOT_FINITE = {
    "nan": ("NaN", "nan"),
    "positive_infinity": ("+infinity", "(?<!-)inf"),
    "negative_infinity": ("-infinity", "-inf"),
}
"""For each field of the statistics: its word in a message, and how such a value looks in a `default`."""


def oddities(spec: Spec, version: Snapshot, summaries: Sequence[tuple[Key, dict[str, Any]]]) -> Iterator[str]:
    """Yield the warnings about a version. `summaries` are what its statistics were assembled from."""
    described = dict(summaries)
    for name, feature in spec.all_features.items():
        yield from _not_finite(name, feature, [split.features[name] for split in version.statistics.splits.values()])
        categories = {
            split: described[index, "features", name].get(CATEGORIES)
            for index, split in enumerate(spec.split_names)
            if (index, "features", name) in described
        }
        if categories.get("train") and None not in categories.values():
            yield from _labels_outside_train(name, spec, version, categories)


def _not_finite(name: str, feature: Feature, splits: Sequence[FeatureStatistics]) -> Iterator[str]:
    """A value that the feature's own `default` holds is meant, and does not count."""
    found = []
    for field, (word, spelling) in _NOT_FINITE.items():
        count = sum(getattr(split, field) or 0 for split in splits)
        if count and not re.search(spelling, str(feature.default), re.IGNORECASE):
            found.append(f"{count:,} {word}")
    if found:
        values = sum(split.values for split in splits)
        yield (
            f"the feature {name} holds NaN or an infinity ({', '.join(found)} of {values:,} values), "
            "which can make a model's loss NaN"
        )


def _labels_outside_train(name: str, spec: Spec, version: Snapshot, categories: Mapping[str, Any]) -> Iterator[str]:
    default = spec.all_features[name].default
    seen = set(categories["train"])
    categories = {split: [value for value in values if value != default] for split, values in categories.items()}
    splits = [split for split, values in categories.items() if not seen.issuperset(values)]
    if not splits:
        return
    unseen = sorted({value for split in splits for value in categories[split]} - seen)
    tokens = version.tokens.get(version.manifest.all_features[name].vocabulary or "", [])

    def spell(value: Any) -> Any:
        return tokens[value] if isinstance(value, int) and 0 <= value < len(tokens) else value

    labels = list(map(spell, unseen))
    if _holds_labels(name, spec, version, list(map(spell, seen)), labels):
        shown = ", ".join(excerpt(label, 40) for label in labels[:_SHOWN])
        more = f" and {len(labels) - _SHOWN:,} more" if len(labels) > _SHOWN else ""
        yield (
            f"the feature {name} has labels that occur only outside train, so a model cannot learn them: "
            f"{shown}{more} in {', '.join(splits)}"
        )


def _holds_labels(name: str, spec: Spec, version: Snapshot, seen: list[Any], unseen: list[Any]) -> bool:
    """Return whether a feature is a label. New users, items and words outside train are to be expected."""
    info, is_few = version.manifest.all_features[name], len(seen) + len(unseen) <= _FEW_LABELS
    column = info.ids.column if info.ids else spec.all_features[name].from_ or name
    kind = kind_by_name(column, info.vocabulary or "", name)
    if info.vocabulary is None:
        return kind == "label" and is_few
    if spec.vocabularies[info.vocabulary].tokenizer is not None:
        return False
    if kind:
        return kind == "label"
    if not is_few or column in _split_columns(version):
        return False
    is_repeated = version.statistics.splits["train"].features[name].values >= _RECORDS_A_LABEL * len(seen)
    return is_repeated or not set(map(_bare, seen)).isdisjoint(map(_bare, unseen))


def _split_columns(version: Snapshot) -> list[str]:
    """Return the columns that decide the splits. No value of one is meant to be in two splits."""
    rule = version.manifest.split_rule
    return rule.key if rule and rule.by in ("key", "column") else []


def _bare(label: Any) -> str:
    """Return a label without what two files often spell differently: case, spaces, quotes and a full stop."""
    return re.sub(r"""^[\s"']+|[\s"'.]+$""", "", str(label)).casefold()
