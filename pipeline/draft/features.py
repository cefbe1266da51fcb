"""The features of a draft, from the profiles of its columns, with notes on what they leave out or change."""

from collections.abc import Collection, Mapping

from recordmill.pipeline.draft.chats import add_chat_hints, chat_columns, is_content, without_chat_details
from recordmill.pipeline.draft.columns import Path, Profile, TextProfile
from recordmill.pipeline.draft.hints import add_hints
from recordmill.pipeline.draft.objects import usable_profiles
from recordmill.pipeline.draft.writing import Draft, Entry, flow, settings, unused

_FILLERS: dict[str, tuple[object, str]] = {"int64": (0, "0"), "string": ("", "''"), "bytes": ("", "''::BLOB")}
"""What stands in for a missing item of a list, as a value and in SQL."""


def settle_decimal(draft: Draft, profiles: Collection[Profile]) -> str:
    """The decimal mark that most number columns use. A column with the other stays text."""
    numeric = [p for p in profiles if isinstance(p, TextProfile) and "text" not in p.kinds]
    commas = [profile for profile in numeric if "," in profile.marks]
    has_semicolons = settings(draft.source).get("delimiter") == ";"
    dots = [profile for profile in numeric if "." in profile.marks]
    doubtful = [profile for profile in dots if has_semicolons and profile.dots_grouped]
    sure = has_semicolons or not all(profile.grouped for profile in commas)
    if sure and len(commas) > len(dots) - len(doubtful):
        draft.source.append(Entry("decimal", ","))
        return ","
    for profile in commas:
        profile.note = 'for decimal commas, set `decimal: ","` under `source` and make this float32'
    if len(doubtful) == len(dots):
        for profile in doubtful:
            profile.kinds.add("text")
            profile.note = 'the dots may mark thousands; set `decimal` to "," or "." under `source` to get numbers'
    elif doubtful:
        draft.source.append(Entry("decimal", "."))
    return "."


def settle_missing(draft: Draft, profiles: Collection[Profile], decimal: str) -> set[str]:
    """The spellings that stand for missing numbers. Text columns keep theirs, by a default.

    A default can restore only one. Where that is not enough, none is drafted, and the numbers stay text.
    """
    marked = [profile for profile in profiles if isinstance(profile, TextProfile) and profile.markers]
    numeric = [profile for profile in marked if profile.feature(decimal).get("type") != "string"]
    markers = {marker for profile in numeric for marker in profile.markers}
    texts = [profile for profile in marked if profile.feature(decimal).get("type") == "string"]
    if any(len(profile.markers & markers) > 1 for profile in texts):
        for profile in numeric:
            profile.kinds.add("text")
        return set()
    if markers:
        draft.source.append(Entry("missing", sorted(markers), "found among numbers"))
    return markers


def add_features(draft: Draft, profiles: Mapping[Path, Profile], rows: int, *, wrapped: bool) -> None:
    """`wrapped` says that single values come as lists of one, and that lists of lists are feature lists."""
    decimal = settle_decimal(draft, profiles.values())
    markers = settle_missing(draft, profiles.values(), decimal)
    taken = {str(path[0]).casefold() for path in profiles}
    texts = {}
    unfit, filled = [], []
    chats = chat_columns(profiles)
    for path, profile in usable_profiles(draft, without_chat_details(draft, profiles, chats), rows).items():
        name = str(path[0]) if len(path) == 1 else unused("_".join(filter(None, path)), taken)
        feature = profile.feature(decimal)
        numeric = feature.get("type") not in ("string", "bytes")
        shape, stepped = _shape(profile, rows, numeric=numeric, wrapped=wrapped)
        if not name or "mixed" in profile.kinds or -1 in shape[1:] or (profile.gaps and len(profile.lengths) > 1):
            unfit.append(name)
            continue
        comment = "float32 would round these numbers" if "raw" in feature else profile.note
        feature |= {"shape": shape} if shape else {}
        column = sql = _sql(_identifier(str(path[0])), path[1:])
        absent = (profile.cells if isinstance(profile, TextProfile) and not numeric else profile.present) < rows
        if absent if profile.optional is None else profile.optional:
            feature["optional"] = True
        if profile.gaps:
            filler, spelled = _FILLERS.get(feature.get("type", ""), (float("nan"), "'NaN'::DOUBLE"))
            if "optional" in feature:  # A default would also make up a list for a row that has none.
                sql = f"[coalesce(item, {spelled}) for item in {column}]"
                feature |= {"finite": False} if isinstance(filler, float) else {}
            else:
                feature["default"] = filler
            comment = f"{flow(filler)} stands in for missing items"
            filled.append(name)
        elif isinstance(profile, TextProfile) and feature == {"type": "string"} and profile.markers & markers:
            feature["default"], comment = min(profile.markers & markers), "what `missing` lists is kept here, as text"
        if len(path) > 1 or sql != column:
            draft.steps.append(Entry(None, {"derive": {name: sql}}))
        entry = Entry(name, feature["type"] if list(feature) == ["type"] else feature, comment)
        (draft.feature_lists if stepped else draft.features).append(entry)
        if path[0] in chats:
            draft.chat_contents |= {f"{path[0]}: {path[-1]}": name} if is_content(path) else {}
        elif feature.get("type") == "string" and len(profile.lengths) < 2 and not profile.gaps and not profile.note:
            texts[name] = profile, "optional" in feature or "default" in feature
    if mixed := {
        str(path[0]): each.common_type for path, each in profiles.items() if not path[1:] and each.common_type
    }:
        draft.source.append(Entry("types", mixed, "the rows have several types here"))
    draft.note("Left out, since no feature can hold them as they are: {}.", unfit)
    draft.note("Lists cannot have missing items, so those are filled in: {}.", filled)
    add_hints(draft, texts, taken)
    if chats:
        add_chat_hints(draft, chats, rows, taken)


def _shape(profile: Profile, rows: int, *, numeric: bool, wrapped: bool) -> tuple[list[int], bool]:
    """A column's shape, and whether it is a feature list."""
    shape = [most if least == most and most and rows > 1 else -1 for least, most in profile.lengths]
    stepped = len(shape) > 1 and (wrapped or -1 in shape[1:])
    shape = shape[stepped:]
    if wrapped and profile.lengths[stepped:] == [(1, 1)]:
        return [], stepped
    return [-1] if not numeric and len(shape) == 1 else shape, stepped


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sql(value: str, path: Path) -> str:
    if not path:
        return value
    if path[0] is not None:
        return _sql(f"{value}.{_identifier(path[0])}", path[1:])
    item = f"item{len(path)}"
    return f"[{_sql(item, path[1:])} for {item} in {value}]"
