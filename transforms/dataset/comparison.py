"""This module compares a version with an earlier one, for `diff` and for the checks that a build must pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from recordmill.schemas.errors import CheckError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.output import Checks
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.drift import Drift, Observed, measure_drift
from recordmill.transforms.dataset.versions import DamagedVersion, Destination
from recordmill.transforms.storage import storage

Schema = dict[str, str]
"""How each feature must be parsed, in words."""


@dataclass(frozen=True)
class Snapshot:
    folder: str
    manifest: Manifest
    statistics: Statistics

    @classmethod
    def read(cls, folder: str) -> "Snapshot":
        return cls(folder, versions.read_manifest(folder), versions.read_statistics(folder))

    def observed(self, feature: str, split: str | None = None) -> Observed:
        """Return what the statistics say of a feature in one split, or in all."""
        info = self.manifest.all_features[feature]
        splits = [each.features[feature] for name, each in self.statistics.splits.items() if split in (None, name)]
        text = info.type in ("string", "bytes") and not (info.raw or info.quantize)
        return Observed(splits, text or info.vocabulary is not None, self.tokens.get(info.vocabulary or ""))

    @cached_property
    def tokens(self) -> dict[str, list[str]]:
        paths = {name: storage.join(self.folder, each.path) for name, each in self.manifest.vocabularies.items()}
        return {name: (storage.read_if_present(path) or b"").decode().split("\n")[:-1] for name, path in paths.items()}


def schema_of(features: Mapping[str, FeatureInfo], feature_lists: Mapping[str, FeatureInfo]) -> Schema:
    return {name: _describe(info) for name, info in features.items()} | {
        name: f"feature list of {_describe(info)}" for name, info in feature_lists.items()
    }


def schema_changes(old: Manifest, new: Schema) -> list[str]:
    before = schema_of(old.features, old.feature_lists)
    changes = [f"the feature {name} ({kind}) is gone" for name, kind in before.items() if name not in new]
    for name, kind in new.items():
        if name not in before:
            changes.append(f"the feature {name} ({kind}) is new")
        elif before[name] != kind:
            changes.append(f"the feature {name} went from {before[name]} to {kind}")
    return changes


def drift_of(feature: str, old: Snapshot, new: Snapshot) -> Drift | None:
    """Return how far a feature has drifted, or None unless both versions have the feature and some records."""
    if all(feature in each.manifest.all_features and each.manifest.records for each in (old, new)):
        return measure_drift(old.observed(feature), new.observed(feature))
    return None


def check_schema(spec: Spec, features: Mapping[str, FeatureInfo], current: Manifest) -> None:
    """Apply `allow_schema_change`, which needs no data."""
    schema = schema_of(
        *({name: features[name] for name in names} for names in (spec.features, spec.feature_lists or ()))
    )
    if not spec.checks.allow_schema_change and (changes := schema_changes(current, schema)):
        remedy = "If that is meant, add --set checks.allow_schema_change=true, or set it in the spec."
        raise CheckError(_failure_message(current, changes, remedy))


def check_against_current(spec: Spec, destination: Destination, new: Snapshot) -> None:
    """Apply `allow_schema_change`, `max_shrink` and `max_drift`. A damaged version does not block its successor."""
    if destination.parent is None:
        return
    try:
        old = Snapshot.read(storage.join(destination.dataset, destination.parent))
    except DamagedVersion:
        return
    check_schema(spec, new.manifest.all_features, old.manifest)
    if problems := [*_shrinkage(spec.checks, old.manifest, new.manifest), *_drifts(spec.checks, "max_drift", old, new)]:
        remedy = "If that is meant, raise the limit for one build, as in --set checks.{}=1."
        raise CheckError(
            _failure_message(
                old.manifest, problems, remedy.format("max_shrink" if "max_shrink" in problems[0] else "max_drift")
            )
        )


def check_new_parts(spec: Spec, destination: Destination, parts: Mapping[str, Snapshot]) -> None:
    """Apply `max_new_drift` to some parts, each with the statistics of its own records."""
    try:
        old = Snapshot.read(destination.parent_folder)
    except DamagedVersion:
        return
    tokens, problems = next(iter(parts.values())).tokens, []
    for part, new in parts.items():
        vars(new)["tokens"] = tokens  # All have the same vocabularies, which are thus read once.
        problems += [f"in the part {part}, {problem}" for problem in _drifts(spec.checks, "max_new_drift", old, new)]
    if problems:
        remedy = "If that is meant, raise the limit for one build, as in --set checks.max_new_drift=1."
        raise CheckError(_failure_message(old.manifest, problems, remedy))


def check_skew(spec: Spec, new: Snapshot) -> None:
    """Apply `max_skew`. A split without records has no distribution to compare."""
    base, splits = spec.split_names[spec.fitting_split or 0], new.manifest.splits
    others = [name for name, split in splits.items() if name != base and split.records and splits[base].records]
    problems = []
    for name, limit in _limits(spec.checks.max_skew, new.manifest).items():
        for split in others:
            skew = measure_drift(new.observed(name, base), new.observed(name, split))
            if skew.distance > limit:
                cause = f"over checks.max_skew ({limit:g}): {skew}"
                problems.append(f"the feature {name} differs by {skew.distance:.4g} in {split}, {cause}")
    if problems:
        raise CheckError(f"against the split {base}:{_listed(problems)}\nNothing was published.")


def _limits(limits: float | dict[str, float] | None, manifest: Manifest) -> dict[str, float]:
    if isinstance(limits, dict):
        return limits
    return {} if limits is None else dict.fromkeys(manifest.all_features, limits)


def _shrinkage(checks: Checks, old: Manifest, new: Manifest) -> list[str]:
    if checks.max_shrink is None:
        return []
    problems = []
    for name, split in old.splits.items():
        records = new.splits[name].records if name in new.splits else 0
        lost = round((split.records - records) / max(split.records, 1), 12)
        if lost > round(checks.max_shrink, 12):
            problems.append(
                f"the split {name} went from {split.records:,} records to {records:,}: "
                f"a loss of {lost * 100:.4g}%, over checks.max_shrink ({checks.max_shrink * 100:g}%)"
            )
    return problems


def _drifts(checks: Checks, check: str, old: Snapshot, new: Snapshot) -> list[str]:
    return [
        f"the feature {name} drifted by {drift.distance:.4g}, over checks.{check} ({limit:g}): {drift}"
        for name, limit in _limits(getattr(checks, check), new.manifest).items()
        if (drift := drift_of(name, old, new)) and drift.distance > limit
    ]


def _failure_message(current: Manifest, problems: list[str], remedy: str) -> str:
    return f"against the current version, {current.version}:{_listed(problems)}\nNothing was published. {remedy}"


def _listed(problems: list[str]) -> str:
    lines = "".join(f"\n  {problem}" for problem in problems[:20])
    return lines + (f"\n  and {len(problems) - 20} more" if len(problems) > 20 else "")


def _describe(info: FeatureInfo) -> str:
    packing = f"raw {info.raw}" if info.raw else f"quantized to {list(info.quantize)}" if info.quantize else info.type
    return f"{'optional ' * info.optional}{packing}{f' {info.shape}' if info.shape else ''}"
