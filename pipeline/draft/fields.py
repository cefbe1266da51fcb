"""Choosing the columns and nested fields that become features. Objects whose keys are data are left out."""

from collections.abc import Collection, Mapping

from recordmill.pipeline.draft.document import Draft, to_dict
from recordmill.pipeline.draft.profiles import MAX_FIELDS, Path, Profile, TextProfile, format_path

_SPARSE_FIELDS = 50


def usable_profiles(draft: Draft, profiles: Mapping[Path, Profile], rows: int) -> dict[Path, Profile]:
    """Return the profiles that can become features, and add notes on the others to the draft."""
    fields = _fields_of_objects(profiles)
    columns = fields.pop((), {})
    maps = {path: None for path, profile in profiles.items() if "map" in profile.kinds}
    for path, present in fields.items():
        if len(present) > MAX_FIELDS or _is_sparse(present.values(), rows):
            maps[path] = None
    if to_dict(draft.source)["format"] in ("json", "jsonl") and _is_sparse(columns.values(), rows):
        # The reader has already skipped the rarest keys of such rows, so they cannot be listed.
        columns = dict(sorted(columns.items(), key=lambda column: -column[1])[:MAX_FIELDS])
        draft.warnings.append(f"The rows have many rare keys. Any beyond the {len(columns)} commonest are left out.")
    twins = _case_twins({path: names for path, names in fields.items() if path not in maps})
    hidden = maps | twins
    usable, empty, beyond, derived = {}, [], [], 0
    for path, profile in profiles.items():
        if path[0] not in columns or any(path[:end] in hidden for end in range(1, len(path) + 1)):
            continue
        if not profile.kinds and not isinstance(profile, TextProfile):
            # An object that is null throughout one batch still gets its fields' profiles from other batches.
            if path not in fields:
                empty.append(format_path(path))
            continue
        derived += len(path) > 1
        if len(path) > 1 and derived > MAX_FIELDS:
            beyond.append(format_path(path))
        else:
            usable[path] = profile
    draft.note("Left out, as maps whose many keys are data and not columns: {}.", list(map(format_path, maps)))
    draft.note(
        "Left out, since SQL cannot tell them from fields in another letter case: {}.", list(map(format_path, twins))
    )
    draft.note("Left out, for having no values: {}.", empty)
    draft.note(f"Left out, past the first {MAX_FIELDS} fields of objects: {{}}.", beyond)
    return usable


def _fields_of_objects(profiles: Mapping[Path, Profile]) -> dict[Path, dict[str | None, int]]:
    """Return how many rows have each field of each object. The empty path stands for the rows themselves."""
    objects: dict[Path, dict[str | None, int]] = {}
    for path, profile in profiles.items():
        for end in range(len(path)):
            fields = objects.setdefault(path[:end], {})
            fields[path[end]] = max(fields.get(path[end], 0), profile.present)
    return objects


def _case_twins(objects: Mapping[Path, Collection[str | None]]) -> dict[Path, None]:
    """Return the fields whose names differ from an earlier one of their object only in letter case."""
    twins: dict[Path, None] = {}
    for path, names in objects.items():
        firsts: dict[str, str] = {}
        for name in filter(None, names):
            if firsts.setdefault(name.casefold(), name) != name:
                twins[(*path, name)] = None
    return twins


def _is_sparse(present: Collection[int], rows: int) -> bool:
    """Return whether there are many keys, and a row has on average less than an eighth of them."""
    return len(present) > _SPARSE_FIELDS and 8 * sum(present) < rows * len(present)
