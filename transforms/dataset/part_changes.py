"""The summary, `diff` and the report say here, in the same words, what became of an incremental dataset's parts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from recordmill.schemas.manifest import Manifest

_NAMES_SHOWN = 5


def compare_parts(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """Return the names of the parts that differ between any two versions, and of those whose shards both have."""
    before, after = ({part.name: part.digest for part in each.parts or ()} for each in (old, new))
    old_shards, new_shards = _shards_by_part(old), _shards_by_part(new)
    kept = [name for name, digest in after.items() if before.get(name) == digest]
    if new.parent == old.version:
        reused = {part.name for part in new.parts or () if part.reused}
    else:
        reused = {name for name in kept if old_shards.get(name) == new_shards.get(name)}
    return {
        "added": [name for name in after if name not in before],
        "changed": [name for name, digest in after.items() if before.get(name, digest) != digest],
        "removed": [name for name in before if name not in after],
        "reused": [name for name in kept if name in reused],
        "converted again": [name for name in kept if name not in reused],
    }


def describe_parts(manifest: Manifest) -> Iterator[str]:
    """Yield a line for each kind of change that a version's build found or made."""
    parts = manifest.parts or []
    for change in ("added", "changed"):
        if names := [part.name for part in parts if part.change == change]:
            yield f"{change}: {some_names(names)}"
    if manifest.removed_parts:
        yield f"removed: {some_names(manifest.removed_parts)}"
    if adopted := [part.name for part in parts if part.reused and part.change != "unchanged"]:
        yield f"taken from a build that did not publish: {some_names(adopted)}"
    for cause, count in Counter(part.cause for part in parts if part.cause).items():
        yield f"{count:,} unchanged, but converted because {cause}"


def some_names(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _shards_by_part(manifest: Manifest) -> dict[str | None, list[tuple[str, str]]]:
    shards: dict[str | None, list[tuple[str, str]]] = {}
    for name, split in manifest.splits.items():
        for shard in split.shards:
            shards.setdefault(shard.part, []).append((name, shard.crc32c))
    return shards
