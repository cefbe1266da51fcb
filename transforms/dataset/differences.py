"""This module makes the report of `recordmill diff`, as plain data and as lines."""

from collections.abc import Iterator, Mapping
from typing import Any

from recordmill.schemas.fitted import FittedValues
from recordmill.transforms.dataset.comparison import Snapshot, drift_of, schema_changes, schema_of
from recordmill.transforms.dataset.lending import read_fitted
from recordmill.transforms.dataset.part_changes import compare_parts, some_names


def differences(old: Snapshot, new: Snapshot) -> dict[str, Any]:
    before, after = old.manifest, new.manifest
    drifts = {name: drift for name in after.all_features if (drift := drift_of(name, old, new))}
    inputs = [{each.path: each for each in manifest.inputs} for manifest in (before, after)]
    return {
        "old": before.version,
        "new": after.version,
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
        **({"parts": compare_parts(before, after)} if before.parts or after.parts else {}),
        "inputs": {
            "added": [path for path in inputs[1] if path not in inputs[0]],
            "removed": [path for path in inputs[0] if path not in inputs[1]],
            "changed": [path for path, each in inputs[1].items() if inputs[0].get(path, each) != each],
        },
    }


def describe_differences(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['old']} -> {found['new']}"
    sections = {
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
        "parts": [f"{what}: {some_names(names)}" for what, names in found.get("parts", {}).items() if names],
        "inputs": [f"{what}: {some_names(paths)}" for what, paths in found["inputs"].items() if paths],
    }
    for title, lines in sections.items():
        if lines or title in ("schema", "inputs"):
            yield f"{title}:" if lines else f"{title}: unchanged"
            yield from (f"  {line}" for line in lines)


def _old_and_new(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, dict[str, int]]:
    return {name: {"old": old.get(name, 0), "new": new.get(name, 0)} for name in {**old, **new}}


def _vocabulary_changes(old: list[str], new: list[str]) -> dict[str, int]:
    shared, same = len(set(old) & set(new)), sum(a == b for a, b in zip(old, new, strict=False))
    sizes = {"old": len(old), "new": len(new)}
    return sizes | {"added": len(new) - shared, "removed": len(old) - shared, "moved": shared - same}


def _fitted_changes(old: list[FittedValues], new: list[FittedValues]) -> list[dict[str, Any]]:
    """Pair the fitted steps by what they do to which column, since their numbers shift when a spec is edited."""
    waiting, pairs = list(old), list[tuple[FittedValues | None, FittedValues | None]]()
    for step in new:
        match = next((each for each in waiting if each.title == step.title), None)
        pairs.append((waiting.pop(waiting.index(match)) if match else None, step))
    changes = []
    for before, after in [*pairs, *((each, None) for each in waiting)]:
        values = [each and each.values for each in (before, after)]
        words = [each.in_words() if each else "none" for each in (before, after)]
        summary = f"{words[1]}, unchanged" if values[0] == values[1] else " -> ".join(words)
        title = next(each.title for each in (after, before) if each)
        changes.append({"step": title, "old": values[0], "new": values[1], "summary": summary})
    return changes


def _describe_change(pair: Mapping[str, int]) -> str:
    old, new = pair["old"], pair["new"]
    return f"{old:,}" if old == new else f"{old:,} -> {new:,}" + (f" ({(new - old) / old:+.1%})" if old else "")
