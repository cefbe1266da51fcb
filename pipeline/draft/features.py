"""The features of a draft, from the profiles of its columns, with hints for those that hold text."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from recordmill.pipeline.draft.columns import Path, Profile, TextProfile
from recordmill.pipeline.draft.writing import Draft, Entry, settings

_HINTS = 8
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")
"""Scripts that put no spaces between words."""
_FILLERS = {"int64": 0, "string": "", "bytes": ""}


def settle_decimal(draft: Draft, profiles: Collection[Profile]) -> str:
    """The decimal mark that most number columns use. A column with the other stays text."""
    numeric = [p for p in profiles if isinstance(p, TextProfile) and "text" not in p.kinds]
    commas = [profile for profile in numeric if "," in profile.marks]
    sure = settings(draft.source).get("delimiter") == ";" or not all(profile.grouped for profile in commas)
    if sure and len(commas) > sum("." in profile.marks for profile in numeric):
        draft.source.append(Entry("decimal", ","))
        return ","
    for profile in commas:
        profile.note = 'for decimal commas, set `decimal: ","` under `source` and make this float32'
    return "."


def add_features(draft: Draft, profiles: Mapping[Path, Profile], rows: int, *, wrapped: bool) -> None:
    """`wrapped` says that single values come as lists of one, and that lists of lists are feature lists."""
    decimal = settle_decimal(draft, profiles.values())
    taken = {str(path[0]).casefold() for path in profiles}
    texts = {}
    for path, profile in profiles.items():
        if not profile.kinds and not isinstance(profile, TextProfile):
            # Objects that are null throughout one batch have their fields' profiles from the others.
            if not any(other[: len(path)] == path != other for other in profiles):
                draft.notes.append(f"Left out: {'.'.join(filter(None, path))!r}, which has no values.")
            continue
        name = str(path[0]) if len(path) == 1 else _unused("_".join(filter(None, path)), taken)
        shape = [most if least == most and most and rows > 1 else -1 for least, most in profile.lengths]
        stepped = len(shape) > 1 and (wrapped or -1 in shape[1:])
        feature = profile.feature(decimal)
        numeric = feature.get("type") not in ("string", "bytes")
        shape = shape[stepped:]
        if wrapped and profile.lengths[stepped:] == [(1, 1)]:
            shape = []
        elif not numeric and len(shape) == 1:
            shape = [-1]
        if not name or "mixed" in profile.kinds or -1 in shape[1:] or (profile.gaps and len(profile.lengths) > 1):
            draft.notes.append(f"Left out: the column {name!r}, which no feature can hold as it is.")
            continue
        comment = "float32 would round these numbers" if "raw" in feature else profile.note
        feature |= {"shape": shape} if shape else {}
        if profile.gaps:
            feature["default"] = _FILLERS.get(feature.get("type", ""), float("nan"))
            comment = "the default stands in for missing items"
        elif profile.present < rows and (numeric or not isinstance(profile, TextProfile)):
            feature["optional"] = True
        if len(path) > 1:
            draft.steps.append(Entry(None, {"derive": {name: _sql(_identifier(str(path[0])), path[1:])}}))
        entry = Entry(name, feature["type"] if list(feature) == ["type"] else feature, comment)
        (draft.feature_lists if stepped else draft.features).append(entry)
        if feature.get("type") == "string" and len(profile.lengths) < 2 and not profile.gaps and not profile.note:
            texts[name] = profile, "optional" in feature
    _add_hints(draft, texts, taken)


def _add_hints(draft: Draft, texts: Mapping[str, tuple[Profile, bool]], taken: set[str]) -> None:
    vocabularies: dict[str, Any] = {}
    hints = [(name, optional, *hint) for name, (p, optional) in texts.items() if (hint := _hint(name, p))]
    for name, optional, step, vocabulary, options in sorted(hints, key=lambda hint: hint[2] == "lookup")[:_HINTS]:
        listed = step == "tokenize" or bool(texts[name][0].lengths)
        ids = _unused(f"{name}_id{'s' * listed}", taken)
        vocabulary = vocabulary or _unused(re.sub(r"\W+", "_", name, flags=re.ASCII)[:50].lower(), set(vocabularies))
        vocabularies[vocabulary] = options
        length = {"max_length": 128} if step == "tokenize" else {}
        draft.steps.append(
            Entry(None, {step: {"from": name, "to": ids, "vocabulary": vocabulary, **length}}, hint=True)
        )
        feature = {"type": "int64", **({"shape": [-1]} if listed else {}), **({"optional": True} if optional else {})}
        draft.features.append(Entry(ids, feature if len(feature) > 1 else "int64", hint=True))
    draft.vocabularies += [Entry(name, options, hint=True) for name, options in vocabularies.items()]
    if hints:
        draft.notes.append("To turn text into ids, uncomment its vocabulary, its step and its feature.")


def _hint(name: str, profile: Profile) -> tuple[str, str | None, dict[str, Any]] | None:
    """The step that suits a column, with its vocabulary's name and options. Labels get a vocabulary of their own."""
    examples = [text for text in profile.examples if text]
    if not examples:
        return None
    if len(set(examples)) <= min(len(examples) // 5, 60):
        return "lookup", None, {}
    if profile.lengths:
        return "lookup", None, {"tokenizer": "none"}
    if name == "sequence" and all(map(str.isalpha, examples[:5])):
        return "tokenize", "characters", {"tokenizer": "characters"}
    if 2 * sum(bool(_UNSPACED.search(text)) for text in examples) > len(examples):
        return "tokenize", "characters", {"tokenizer": "characters"}
    if 3 * sum(" " in text.strip() and any(map(str.islower, text)) for text in examples) > len(examples):
        return "tokenize", "words", {"tokenizer": "words", "lowercase": True, "size": 30000}
    return None


def _unused(name: str, taken: set[str]) -> str:
    while name.casefold() in taken:
        name += "_"
    taken.add(name.casefold())
    return name


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sql(value: str, path: Path) -> str:
    if not path:
        return value
    if path[0] is not None:
        return _sql(f"{value}.{_identifier(path[0])}", path[1:])
    item = f"item{len(path)}"
    return f"[{_sql(item, path[1:])} for {item} in {value}]"
