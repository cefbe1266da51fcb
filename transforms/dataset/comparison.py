"""Compare a version with an earlier one, for `diff` and for the checks that a build must pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from recordmill.schemas.errors import CheckError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.baseline import Baseline, settings_of
from recordmill.transforms.dataset.drift import Drift, Observed, measure_drift
from recordmill.transforms.dataset.ids import moved_ids, unknown_rises
from recordmill.transforms.dataset.problems import Problem, listed, refuse
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.storage import storage

Schema = dict[str, str]
"""How each feature must be parsed, in words."""
_MAX_SHRINK, _FEWEST_RECORDS = 0.5, 100
"""The default of `max_shrink`, and the size of the smallest split that it applies to."""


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


def check_schema(spec: Spec, features: Mapping[str, FeatureInfo], old: Baseline) -> None:
    """Apply `allow_schema_change` before any work. If the manifest is damaged, publishing tells all that fails."""
    if old.manifest:
        refuse(old, _schema_problems(spec, features, old))


def problems_against(spec: Spec, old: Baseline, new: Snapshot) -> Iterator[Problem]:
    """Apply the checks that compare a version with the current one. A check that cannot be made fails."""
    # Fitting afresh for one night is meant to move ids, but excuses no loss of records or rise in unknown ids.
    is_unchanged = old.has_spec(spec, apart_from=["fitted_from"])
    yield from _schema_problems(spec, new.manifest.all_features, old)
    yield from _shrinkage(spec, old, new.manifest, is_unchanged=is_unchanged)
    if old.has_spec(spec):
        yield from moved_ids(spec, old, new.folder)
    yield from unknown_rises(spec, old, new.manifest, new.statistics, is_unchanged=is_unchanged)
    yield from _drifts(spec, "max_drift", old, {"": new})
    if not (old.manifest and old.statistics):
        # The parts are compared later, but one message must name all that damage keeps from being checked.
        yield from _drifts(spec, "max_new_drift", old, {"": new})


def check_new_parts(spec: Spec, destination: Destination, parts: Mapping[str, Snapshot]) -> None:
    """Apply `max_new_drift` to some parts, each with the statistics of its own records."""
    if old := Baseline.of(destination):
        tokens = next(iter(parts.values())).tokens
        for new in parts.values():
            vars(new)["tokens"] = tokens  # All have the same vocabularies, which are thus read once.
        refuse(old, _drifts(spec, "max_new_drift", old, {f"in the part {name}, ": new for name, new in parts.items()}))


def check_skew(spec: Spec, new: Snapshot) -> None:
    """Apply `max_skew`. A split without records has no distribution to compare."""
    base, splits = spec.split_names[spec.training_split], new.manifest.splits
    others = [name for name, split in splits.items() if name != base and split.records and splits[base].records]
    problems = []
    for name, limit in _limits(spec.checks.max_skew, new.manifest).items():
        for split in others:
            skew = measure_drift(new.observed(name, base), new.observed(name, split))
            if skew.distance > limit:
                cause = f"over checks.max_skew ({limit:g}): {skew}"
                problems.append(f"the feature {name} differs by {skew.distance:.4g} in {split}, {cause}")
    if problems:
        raise CheckError(f"against the split {base}:{listed(problems)}\nNothing was published.")


def _limits(limits: float | dict[str, float] | None, manifest: Manifest) -> dict[str, float]:
    if isinstance(limits, dict):
        return limits
    return {} if limits is None else dict.fromkeys(manifest.all_features, limits)


def _schema_problems(spec: Spec, features: Mapping[str, FeatureInfo], old: Baseline) -> Iterator[Problem]:
    if spec.checks.allow_schema_change:
        return
    setting = "checks.allow_schema_change=true"
    if old.manifest:
        schema = schema_of(
            *({name: features[name] for name in names} for names in (spec.features, spec.feature_lists or ()))
        )
        yield from (Problem(change, setting) for change in schema_changes(old.manifest, schema))
    elif any((old.settings or {}).get(key) != settings_of(spec).get(key) for key in ("features", "feature_lists")):
        yield Problem.unchecked("the features", versions.MANIFEST, setting)


def _shrinkage(spec: Spec, old: Baseline, new: Manifest, *, is_unchanged: bool) -> Iterator[Problem]:
    limit, fewest, setting = spec.checks.max_shrink, 0, "checks.max_shrink=1"
    if limit is None:
        limit, fewest = _MAX_SHRINK if is_unchanged else 1, _FEWEST_RECORDS
    if limit == 1:
        return
    if old.manifest is None:
        yield Problem.unchecked("the sizes of the splits", versions.MANIFEST, setting)
        return
    for name, split in old.manifest.splits.items():
        records = new.splits[name].records if name in new.splits else 0
        lost = round((split.records - records) / max(split.records, 1), 12)
        if split.records >= fewest and lost > round(limit, 12):
            yield Problem(
                f"the split {name} went from {split.records:,} records to {records:,}: "
                f"a loss of {lost * 100:.4g}%, over checks.max_shrink ({limit * 100:g}%)",
                setting,
            )


def _drifts(spec: Spec, check: str, old: Baseline, news: Mapping[str, Snapshot]) -> Iterator[Problem]:
    """Apply a limit on drift to some statistics, each under the words that start its messages."""
    limits = _limits(getattr(spec.checks, check), next(iter(news.values())).manifest)
    setting = f"checks.{check}=1"
    if all(limit == 1 for limit in limits.values()):
        return
    if old.manifest is None or old.statistics is None:
        yield Problem.unchecked(
            "the distributions", versions.STATISTICS if old.manifest else versions.MANIFEST, setting
        )
        return
    before = Snapshot(old.folder, old.manifest, old.statistics)
    for where, new in news.items():
        for name, limit in limits.items():
            if (drift := drift_of(name, before, new)) and drift.distance > limit:
                cause = f"over checks.{check} ({limit:g}): {drift}"
                yield Problem(f"{where}the feature {name} drifted by {drift.distance:.4g}, {cause}", setting)


def _describe(info: FeatureInfo) -> str:
    packing = f"raw {info.raw}" if info.raw else f"quantized to {list(info.quantize)}" if info.quantize else info.type
    return f"{'optional ' * info.optional}{packing}{f' {info.shape}' if info.shape else ''}"
