"""A draft's features, from the profiles of its columns, with notes on what they leave out or change."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from recordmill.pipeline.draft.chats import add_chat_hints, chat_columns, is_content, without_chat_details
from recordmill.pipeline.draft.document import Draft, Entry, to_dict, to_yaml, unique_name
from recordmill.pipeline.draft.fields import usable_profiles
from recordmill.pipeline.draft.file_columns import SearchFolders, add_load_hints
from recordmill.pipeline.draft.profiles import Path, Profile, TextProfile

_FILLERS: dict[str, tuple[object, str]] = {"int64": (0, "0"), "string": ("", "''"), "bytes": ("", "''::BLOB")}
"""The replacement for a missing item of a list, by type: as a value and in SQL."""
_MAX_HINTS = 8
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")
"""Scripts that put no spaces between words."""


def _choose_decimal_mark(draft: Draft, profiles: Collection[Profile]) -> str:
    """Set and return the decimal mark that most numeric columns use. A column with the other mark stays text."""
    numeric = [p for p in profiles if isinstance(p, TextProfile) and "text" not in p.kinds]
    commas = [profile for profile in numeric if "," in profile.marks]
    has_semicolons = to_dict(draft.source).get("delimiter") == ";"
    dots = [profile for profile in numeric if "." in profile.marks]
    doubtful = [profile for profile in dots if has_semicolons and profile.dots_may_group]
    sure = has_semicolons or not all(profile.commas_may_group for profile in commas)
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


def _choose_missing_markers(draft: Draft, profiles: Collection[Profile], decimal: str) -> set[str]:
    """Set and return `source.missing`: the markers found in numeric columns.

    `missing` applies to every column, so a text column gets its marker back through `default`. That restores only one
    marker. If a text column has several, no marker is set, and the numeric columns stay text.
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


def add_features(
    draft: Draft, profiles: Mapping[Path, Profile], rows: int, search: SearchFolders, *, wrapped: bool
) -> None:
    """Add a feature for each usable column or field, and hints on how to load files and turn texts into ids.

    Args:
        draft: The draft to extend.
        profiles: The profile of each column or nested field.
        rows: The number of rows that were profiled.
        search: Where to look for the files that a column names.
        wrapped: Whether single values come as lists of one, and lists of lists are feature lists, as in TFRecords.
    """
    decimal = _choose_decimal_mark(draft, profiles.values())
    markers = _choose_missing_markers(draft, profiles.values(), decimal)
    taken = {str(path[0]).casefold() for path in profiles}
    texts = {}
    unfit, filled = [], []
    chats = chat_columns(profiles)
    for path, profile in usable_profiles(draft, without_chat_details(draft, profiles, chats), rows).items():
        name = str(path[0]) if len(path) == 1 else unique_name("_".join(filter(None, path)), taken)
        feature = profile.feature(decimal)
        numeric = feature.get("type") not in ("string", "bytes")
        shape, is_feature_list = _shape(profile, rows, numeric=numeric, wrapped=wrapped)
        has_nested_gaps = profile.has_missing_items and len(profile.lengths) > 1
        if not name or "mixed" in profile.kinds or -1 in shape[1:] or has_nested_gaps:
            unfit.append(name)
            continue
        comment = "float32 would round these numbers" if "raw" in feature else profile.note
        if shape:
            feature["shape"] = shape
        if _is_optional(profile, rows, numeric=numeric):
            feature["optional"] = True
        column = sql = _sql(_identifier(str(path[0])), path[1:])
        if profile.has_missing_items:
            sql, comment = _fill_missing_items(feature, column)
            filled.append(name)
        elif isinstance(profile, TextProfile) and feature == {"type": "string"} and profile.markers & markers:
            feature["default"], comment = min(profile.markers & markers), "what `missing` lists is kept here, as text"
        if len(path) > 1 or sql != column:
            draft.steps.append(Entry(None, {"derive": {name: sql}}))
        entry = Entry(name, feature["type"] if list(feature) == ["type"] else feature, comment)
        (draft.feature_lists if is_feature_list else draft.features).append(entry)
        if path[0] in chats:
            if is_content(path):
                draft.chat_contents[f"{path[0]}: {path[-1]}"] = name
        elif feature.get("type") == "string" and _may_be_tokenized(profile):
            texts[name] = profile, "optional" in feature or "default" in feature
    mixed = {str(path[0]): each.common_type for path, each in profiles.items() if len(path) == 1 and each.common_type}
    if mixed:
        draft.source.append(Entry("types", mixed, "the rows have several types here"))
    draft.note("Left out, since no feature can hold them as they are: {}.", unfit)
    draft.note("Lists cannot have missing items, so those are filled in: {}.", filled)
    file_columns = add_load_hints(draft, texts, search, taken)
    _add_id_hints(draft, {name: each for name, each in texts.items() if name not in file_columns}, taken)
    if chats:
        add_chat_hints(draft, chats, rows, taken)


def _is_optional(profile: Profile, rows: int, *, numeric: bool) -> bool:
    if profile.optional is not None:
        return profile.optional
    # An empty cell is a value in a text column, but is missing in a numeric one.
    present = profile.cells if isinstance(profile, TextProfile) and not numeric else profile.present
    return present < rows


def _fill_missing_items(feature: dict[str, Any], column: str) -> tuple[str, str]:
    """Change a list feature so that missing items are filled in. Return the SQL for its column, and a comment."""
    filler, filler_sql = _FILLERS.get(feature.get("type", ""), (float("nan"), "'NaN'::DOUBLE"))
    comment = f"{to_yaml(filler)} stands in for missing items"
    if "optional" not in feature:
        feature["default"] = filler
        return column, comment
    # A default would also make up a list for a row that has none.
    if isinstance(filler, float):
        feature["finite"] = False
    return f"[coalesce(item, {filler_sql}) for item in {column}]", comment


def _may_be_tokenized(profile: Profile) -> bool:
    return len(profile.lengths) < 2 and not profile.has_missing_items and not profile.note


def _shape(profile: Profile, rows: int, *, numeric: bool, wrapped: bool) -> tuple[list[int], bool]:
    """Return a column's shape, and whether it is a feature list."""
    shape = [most if least == most and most and rows > 1 else -1 for least, most in profile.lengths]
    is_feature_list = len(shape) > 1 and (wrapped or -1 in shape[1:])
    shape = shape[is_feature_list:]
    if wrapped and profile.lengths[is_feature_list:] == [(1, 1)]:
        return [], is_feature_list
    return [-1] if not numeric and len(shape) == 1 else shape, is_feature_list


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sql(value: str, path: Path) -> str:
    """Return the SQL that selects `path` from the expression `value`."""
    if not path:
        return value
    if path[0] is not None:
        return _sql(f"{value}.{_identifier(path[0])}", path[1:])
    item = f"item{len(path)}"
    return f"[{_sql(item, path[1:])} for {item} in {value}]"


class _IdHint(NamedTuple):
    """A suggested way to turn a text column into ids."""

    step: str
    vocabulary: str | None
    """The vocabulary's name, or None for one that is named after the column."""
    options: dict[str, Any]


def _add_id_hints(draft: Draft, texts: Mapping[str, tuple[Profile, bool]], taken: set[str]) -> None:
    """Add the commented-out vocabularies, steps and features that would turn the text columns into ids.

    `texts` has each text column's profile, and whether any of its values are missing.
    """
    vocabularies: dict[str, Any] = {}
    hints = {name: hint for name, (profile, _) in texts.items() if (hint := _suggest_ids(name, profile))}
    for name in sorted(hints, key=lambda name: hints[name].step == "lookup")[:_MAX_HINTS]:
        (profile, optional), (step, vocabulary, options) = texts[name], hints[name]
        is_list = step == "tokenize" or bool(profile.lengths)
        ids = unique_name(f"{name}_ids" if is_list else f"{name}_id", taken)
        vocabulary = vocabulary or unique_name(
            re.sub(r"\W+", "_", name, flags=re.ASCII)[:50].lower(), set(vocabularies)
        )
        vocabularies[vocabulary] = options
        length = {"max_length": 128} if step == "tokenize" else {}
        draft.steps.append(
            Entry(None, {step: {"from": name, "to": ids, "vocabulary": vocabulary, **length}}, hint=True)
        )
        feature = {"type": "int64", **({"shape": [-1]} if is_list else {}), **({"optional": True} if optional else {})}
        draft.features.append(Entry(ids, feature if len(feature) > 1 else "int64", hint=True))
    draft.vocabularies += [Entry(name, options, hint=True) for name, options in vocabularies.items()]
    if hints:
        draft.notes.append("To turn text into ids, uncomment its vocabulary, its step and its feature.")


def _suggest_ids(name: str, profile: Profile) -> _IdHint | None:
    """Choose the step and vocabulary that suit a text column, from its example values."""
    examples = [text for text in profile.examples if text]
    if not examples:
        return None
    if len(set(examples)) <= min(len(examples) // 5, 60):
        return _IdHint("lookup", None, {})
    if profile.lengths:
        return _IdHint("lookup", None, {"tokenizer": "none"})
    is_sequence = name == "sequence" and all(map(str.isalpha, examples[:5]))
    if is_sequence or 2 * sum(bool(_UNSPACED.search(text)) for text in examples) > len(examples):
        return _IdHint("tokenize", "characters", {"tokenizer": "characters"})
    if 3 * sum(" " in text.strip() and any(map(str.islower, text)) for text in examples) > len(examples):
        return _IdHint("tokenize", "words", {"tokenizer": "words", "lowercase": True, "size": 30000})
    return None
