"""What changed between two versions, as data and as text, for `diff`, the build summary and the report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recordmill.schemas.fitted import FittedValues
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.urls import without_secrets
from recordmill.transforms.dataset.comparison import Snapshot, drift_of, schema_changes, schema_of
from recordmill.transforms.dataset.fitted_version import read_fitted
from recordmill.transforms.dataset.spec_diff import describe_spec_changes, spec_changes

_NAMES_SHOWN = 5


def diff_versions(old: Snapshot, new: Snapshot) -> dict[str, Any]:
    """Return the differences as JSON data, which `recordmill diff --json` prints."""
    before, after = old.manifest, new.manifest
    drifts = {name: drift for name in after.all_features if (drift := drift_of(name, old, new))}
    old_inputs, new_inputs = ({each.path: each for each in manifest.inputs} for manifest in (before, after))
    return {
        "old": before.version,
        "new": after.version,
        "spec": spec_changes(old.folder, new.folder),
        "rows": _old_and_new(before.rows.model_dump(), after.rows.model_dump()),
        "records": _old_and_new(*({name: split.records for name, split in m.splits.items()} for m in (before, after))),
        "schema": schema_changes(before, schema_of(after.features, after.feature_lists)),
        "drift": {
            name: {"distance": d.distance, "cause": str(d) if d.distance else None} for name, d in drifts.items()
        },
        "vocabularies": {
            name: _vocabulary_changes(old.tokens.get(name, []), new.tokens.get(name, []))
            for name in old.tokens | new.tokens
        },
        "fitted": _fitted_changes(*(read_fitted(each.folder).steps for each in (old, new))),
        **({"parts": _compare_partitions(before, after)} if before.parts or after.parts else {}),
        "inputs": {  # Releases before 0.3.0 stored the secrets of URLs.
            "added": [without_secrets(path) for path in new_inputs if path not in old_inputs],
            "removed": [without_secrets(path) for path in old_inputs if path not in new_inputs],
            "changed": [
                without_secrets(path) for path, each in new_inputs.items() if old_inputs.get(path, each) != each
            ],
        },
    }


def describe_diff(found: dict[str, Any]) -> Iterator[str]:
    """Yield the JSON form of a diff as lines of text."""
    yield f"{found['old']} -> {found['new']}"
    sections = {
        "spec": describe_spec_changes(found["spec"]),
        "rows": [f"{name}: {_describe_change(pair)}" for name, pair in found["rows"].items()],
        "records": [f"{name}: {_describe_change(pair)}" for name, pair in found["records"].items()],
        "schema": found["schema"],
        "drift": [
            f"{name}: {drift['distance']:.3f}" + (f"; {drift['cause']}" if round(drift["distance"], 3) else "")
            for name, drift in found["drift"].items()
        ],
        "vocabularies": [
            f"{name}: {_describe_change(each)} tokens; {each['added']:,} added, {each['removed']:,} removed, "
            f"{each['moved']:,} with another id"
            for name, each in found["vocabularies"].items()
        ],
        "fitted": [f"{each['step']}: {each['summary']}" for each in found["fitted"]],
        "parts": [f"{what}: {abbreviate_names(names)}" for what, names in found.get("parts", {}).items() if names],
        "inputs": [f"{what}: {abbreviate_names(paths)}" for what, paths in found["inputs"].items() if paths],
    }
    for title, lines in sections.items():
        if lines or title in ("spec", "schema", "inputs"):
            yield f"{title}:" if lines else f"{title}: unchanged"
            yield from (f"  {line}" for line in lines)


def _old_and_new(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, dict[str, int]]:
    return {name: {"old": old.get(name, 0), "new": new.get(name, 0)} for name in {**old, **new}}


def _vocabulary_changes(old: list[str], new: list[str]) -> dict[str, int]:
    shared, same = len(set(old) & set(new)), sum(a == b for a, b in zip(old, new, strict=False))
    sizes = {"old": len(old), "new": len(new)}
    return sizes | {"added": len(new) - shared, "removed": len(old) - shared, "moved": shared - same}


def _fitted_changes(old: list[FittedValues], new: list[FittedValues]) -> list[dict[str, Any]]:
    """Compare fitted values. Steps are matched by title, since their indices shift when a spec is edited."""
    unmatched, changes = list(old), []
    for step in new:
        match = next((each for each in unmatched if each.title == step.title), None)
        if match:
            unmatched.remove(match)
        changes.append(_fitted_change(step.title, match, step))
    return changes + [_fitted_change(step.title, step, None) for step in unmatched]


def _fitted_change(title: str, old: FittedValues | None, new: FittedValues | None) -> dict[str, Any]:
    old_values, new_values = (each.values if each else None for each in (old, new))
    old_text, new_text = (each.in_words() if each else "none" for each in (old, new))
    summary = f"{new_text}, unchanged" if old_values == new_values else f"{old_text} -> {new_text}"
    return {"step": title, "old": old_values, "new": new_values, "summary": summary}


def _describe_change(pair: Mapping[str, int]) -> str:
    old, new = pair["old"], pair["new"]
    if old == new:
        return f"{old:,}"
    return f"{old:,} -> {new:,}" + (f" ({(new - old) / old:+.1%})" if old else "")


def _compare_partitions(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """Return the names of two versions' partitions, grouped by what happened to them."""
    before, after = ({partition.name: partition.digest for partition in each.parts or ()} for each in (old, new))
    old_shards, new_shards = _shards_by_partition(old), _shards_by_partition(new)
    kept = [name for name, digest in after.items() if before.get(name) == digest]
    if new.parent == old.version:
        reused = {partition.name for partition in new.parts or () if partition.reused}
    else:
        reused = {name for name in kept if old_shards.get(name) == new_shards.get(name)}
    return {
        "added": [name for name in after if name not in before],
        "changed": [name for name, digest in after.items() if before.get(name, digest) != digest],
        "removed": [name for name in before if name not in after],
        "reused": [name for name in kept if name in reused],
        "converted again": [name for name in kept if name not in reused],
    }


def describe_partitions(manifest: Manifest) -> Iterator[str]:
    """Yield a line for each kind of change that an incremental build found in its partitions."""
    partitions = manifest.parts or []
    for change in ("added", "changed"):
        if names := [partition.name for partition in partitions if partition.change == change]:
            yield f"{change}: {abbreviate_names(names)}"
    if manifest.removed_parts:
        yield f"removed: {abbreviate_names(manifest.removed_parts)}"
    if adopted := [partition.name for partition in partitions if partition.reused and partition.change != "unchanged"]:
        yield f"taken from a build that did not publish: {abbreviate_names(adopted)}"
    for cause, count in Counter(partition.cause for partition in partitions if partition.cause).items():
        yield f"{count:,} unchanged, but converted because {cause}"


def abbreviate_names(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _shards_by_partition(manifest: Manifest) -> dict[str | None, list[tuple[str, str]]]:
    shards: dict[str | None, list[tuple[str, str]]] = {}
    for name, split in manifest.splits.items():
        for shard in split.shards:
            shards.setdefault(shard.part, []).append((name, shard.crc32c))
    return shards
