"""Comparison of two versions, for `diff` and for the checks before publishing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from recordmill.schemas.errors import CheckError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.baseline import Baseline, Problem, format_list, raise_problems, settings_of
from recordmill.transforms.dataset.drift import Drift, FeatureProfile, measure_drift
from recordmill.transforms.dataset.id_checks import moved_id_problems, unknown_rate_problems
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.storage import storage

Schema = dict[str, str]
"""A description of each feature's stored type and shape, such as `optional int64 [-1]`."""
_DEFAULT_MAX_SHRINK = 0.5
_MIN_RECORDS_FOR_SHRINK = 100
"""The default `max_shrink` does not apply to smaller splits."""


@dataclass(frozen=True)
class Snapshot:
    """A version's manifest and statistics, in memory."""

    folder: str
    manifest: Manifest
    statistics: Statistics

    @classmethod
    def read(cls, folder: str) -> "Snapshot":
        return cls(folder, versions.read_manifest(folder), versions.read_statistics(folder))

    def profile(self, feature: str, split: str | None = None) -> FeatureProfile:
        """Return a feature's statistics in one split, or by default in all splits."""
        info = self.manifest.all_features[feature]
        splits = [each.features[feature] for name, each in self.statistics.splits.items() if split in (None, name)]
        text = info.type in ("string", "bytes") and not (info.raw or info.quantize)
        return FeatureProfile(splits, text or info.vocabulary is not None, self.tokens.get(info.vocabulary or ""))

    @cached_property
    def tokens(self) -> dict[str, list[str]]:
        """Each vocabulary's tokens, in id order."""
        paths = {name: storage.join(self.folder, each.path) for name, each in self.manifest.vocabularies.items()}
        return {name: (storage.read_if_present(path) or b"").decode().split("\n")[:-1] for name, path in paths.items()}


def schema_of(features: Mapping[str, FeatureInfo], feature_lists: Mapping[str, FeatureInfo]) -> Schema:
    return {name: _describe_feature(info) for name, info in features.items()} | {
        name: f"feature list of {_describe_feature(info)}" for name, info in feature_lists.items()
    }


def schema_changes(old: Manifest, new: Schema) -> list[str]:
    """Return a message for each feature that was removed, added or changed."""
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
        return measure_drift(old.profile(feature), new.profile(feature))
    return None


def check_schema(spec: Spec, features: Mapping[str, FeatureInfo], old: Baseline) -> None:
    """Apply `allow_schema_change` before the build starts. A damaged baseline is reported later, by publishing."""
    if old.manifest:
        raise_problems(old, _schema_problems(spec, features, old))


def baseline_problems(spec: Spec, old: Baseline, new: Snapshot) -> Iterator[Problem]:
    """Yield the failures of all checks against the baseline. A check that cannot run counts as failed."""
    # Dropping `fitted_from` for one build may move ids, but must not turn off the shrink and unknown-id checks.
    is_unchanged = old.has_spec(spec, ignoring=["fitted_from"])
    yield from _schema_problems(spec, new.manifest.all_features, old)
    yield from _shrink_problems(spec, old, new.manifest, is_unchanged=is_unchanged)
    if old.has_spec(spec):
        yield from moved_id_problems(spec, old, new.folder)
    yield from unknown_rate_problems(spec, old, new.manifest, new.statistics, is_unchanged=is_unchanged)
    yield from _drift_problems(spec, "max_drift", old, {"": new})
    if not (old.manifest and old.statistics):
        # Partitions are checked later, but this message must already list every check that the damage prevents.
        yield from _drift_problems(spec, "max_new_drift", old, {"": new})


def check_partition_drift(spec: Spec, destination: Destination, partitions: Mapping[str, Snapshot]) -> None:
    """Apply `max_new_drift` to each partition by itself, since one bad day would vanish in a month's statistics.

    Args:
        spec: The spec of the build.
        destination: The version being built.
        partitions: A snapshot with the statistics of each new or changed partition, by name. It must not be empty.
    """
    if old := Baseline.of(destination):
        tokens = next(iter(partitions.values())).tokens
        for new in partitions.values():
            vars(new)["tokens"] = tokens  # Fill the cached property, so that vocabularies are read once.
        raise_problems(
            old,
            _drift_problems(
                spec, "max_new_drift", old, {f"in the part {name}, ": new for name, new in partitions.items()}
            ),
        )


def check_skew(spec: Spec, new: Snapshot) -> None:
    """Apply `max_skew`, which compares each split with the training split. Empty splits are skipped."""
    base, splits = spec.split_names[spec.training_split], new.manifest.splits
    others = [name for name, split in splits.items() if name != base and split.records and splits[base].records]
    problems = []
    for name, limit in _limit_by_feature(spec.checks.max_skew, new.manifest).items():
        for split in others:
            skew = measure_drift(new.profile(name, base), new.profile(name, split))
            if skew.distance > limit:
                cause = f"over checks.max_skew ({limit:g}): {skew}"
                problems.append(f"the feature {name} differs by {skew.distance:.4g} in {split}, {cause}")
    if problems:
        raise CheckError(f"against the split {base}:{format_list(problems)}\nNothing was published.")


def _limit_by_feature(limits: float | dict[str, float] | None, manifest: Manifest) -> dict[str, float]:
    """Return the limit for each feature, from a check that has either one limit or a mapping."""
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


def _shrink_problems(spec: Spec, old: Baseline, new: Manifest, *, is_unchanged: bool) -> Iterator[Problem]:
    """Apply `max_shrink`. Its default applies only if the spec `is_unchanged`."""
    limit, min_records, setting = spec.checks.max_shrink, 0, "checks.max_shrink=1"
    if limit is None:
        limit = _DEFAULT_MAX_SHRINK if is_unchanged else 1
        min_records = _MIN_RECORDS_FOR_SHRINK
    if limit == 1:
        return
    if old.manifest is None:
        yield Problem.unchecked("the sizes of the splits", versions.MANIFEST, setting)
        return
    for name, split in old.manifest.splits.items():
        records = new.splits[name].records if name in new.splits else 0
        lost = round((split.records - records) / max(split.records, 1), 12)
        if split.records >= min_records and lost > round(limit, 12):
            yield Problem(
                f"the split {name} went from {split.records:,} records to {records:,}: "
                f"a loss of {lost * 100:.4g}%, over checks.max_shrink ({limit * 100:g}%)",
                setting,
            )


def _drift_problems(spec: Spec, check: str, old: Baseline, snapshots: Mapping[str, Snapshot]) -> Iterator[Problem]:
    """Apply the drift limit named `check`. `snapshots` maps a message prefix to the statistics to check."""
    limits = _limit_by_feature(getattr(spec.checks, check), next(iter(snapshots.values())).manifest)
    setting = f"checks.{check}=1"
    if all(limit == 1 for limit in limits.values()):
        return
    if old.manifest is None or old.statistics is None:
        yield Problem.unchecked(
            "the distributions", versions.STATISTICS if old.manifest else versions.MANIFEST, setting
        )
        return
    before = Snapshot(old.folder, old.manifest, old.statistics)
    for prefix, new in snapshots.items():
        for name, limit in limits.items():
            if (drift := drift_of(name, before, new)) and drift.distance > limit:
                cause = f"over checks.{check} ({limit:g}): {drift}"
                yield Problem(f"{prefix}the feature {name} drifted by {drift.distance:.4g}, {cause}", setting)


def _describe_feature(info: FeatureInfo) -> str:
    words = ["optional"] if info.optional else []
    if info.raw:
        words.append(f"raw {info.raw}")
    elif info.quantize:
        words.append(f"quantized to {list(info.quantize)}")
    else:
        words.append(info.type)
    if info.shape:
        words.append(str(info.shape))
    return " ".join(words)
