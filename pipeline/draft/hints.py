"""The commented-out vocabularies, steps and features that would turn a draft's text into ids."""

import re
from collections.abc import Mapping
from typing import Any

from recordmill.pipeline.draft.columns import Profile
from recordmill.pipeline.draft.writing import Draft, Entry, unused

_HINTS = 8
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")
"""Scripts that put no spaces between words."""


def add_hints(draft: Draft, texts: Mapping[str, tuple[Profile, bool]], taken: set[str]) -> None:
    """`texts` has each text column's profile, and whether any of its values are missing."""
    vocabularies: dict[str, Any] = {}
    hints = [(name, optional, *hint) for name, (p, optional) in texts.items() if (hint := _hint(name, p))]
    for name, optional, step, vocabulary, options in sorted(hints, key=lambda hint: hint[2] == "lookup")[:_HINTS]:
        listed = step == "tokenize" or bool(texts[name][0].lengths)
        ids = unused(f"{name}_id{'s' * listed}", taken)
        vocabulary = vocabulary or unused(re.sub(r"\W+", "_", name, flags=re.ASCII)[:50].lower(), set(vocabularies))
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
