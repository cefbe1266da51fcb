"""A Hugging Face tokenizer's special tokens are those that its own files name.

The post-processor comes first, since it is what the model's library really puts around a text. Then come the model's
unknown token and the settings in `tokenizer_config.json`. Spelling decides only where all of those are silent, as they
are for GPT-2, whose tokens are defaults in the code of transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Role

_USUAL_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "unknown": ("[UNK]", "<unk>"),
    "start": ("[CLS]", "<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "end": ("[SEP]", "</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>"),
}
_SETTINGS: dict[Role, tuple[str, ...]] = {
    "pad": ("pad_token",),
    "unknown": ("unk_token",),
    "start": ("bos_token", "cls_token"),
    "end": ("eos_token", "sep_token"),
    "mask": ("mask_token",),
}


@dataclass
class SpecialIds:
    ids: dict[Role, int]
    doubts: dict[Role, str] = field(default_factory=dict)
    """For a role whose id may not be what the user means, the reason."""
    unknown_is_nominal: bool = False
    """Whether the unknown token is one with another job, which the model never gives for unknown text."""


@dataclass(frozen=True)
class PairTemplate:
    """A pair has these tokens before, between and after its two texts. Each is an id with its type id."""

    start: list[tuple[int, int]]
    middle: list[tuple[int, int]]
    end: list[tuple[int, int]]
    text_types: tuple[int, int] = (0, 1)


def pair_template(processor: Mapping[str, Any] | None) -> PairTemplate | None:
    """Return how a post-processor joins two texts, or None if it does not say."""
    match processor:
        case {"type": "RobertaProcessing", "cls": [_, start], "sep": [_, end]}:
            return PairTemplate([(start, 0)], [(end, 0), (end, 0)], [(end, 0)], (0, 0))
        case {"cls": [_, start], "sep": [_, end]}:
            return PairTemplate([(start, 0)], [(end, 0)], [(end, 1)])
        case {"pair": pieces, "special_tokens": definitions}:
            return _spelled_out(pieces, definitions)
        case {"processors": processors}:
            return next(filter(None, map(pair_template, processors)), None)
    return None


def _spelled_out(pieces: list[Any], definitions: Mapping[str, Any]) -> PairTemplate:
    texts = [piece["Sequence"] for piece in pieces if "Sequence" in piece]
    if [text["id"] for text in texts] != ["A", "B"]:
        raise SpecError("the tokenizer's template for a pair does not have the first text and then the second")
    gaps: list[list[tuple[int, int]]] = [[]]
    for piece in pieces:
        if token := piece.get("SpecialToken"):
            gaps[-1] += [(index, token["type_id"]) for index in definitions[token["id"]]["ids"]]
        else:
            gaps.append([])
    start, middle, end = gaps
    return PairTemplate(start, middle, end, (texts[0]["type_id"], texts[1]["type_id"]))


def special_ids(description: Mapping[str, Any], settings: Mapping[str, Any], tokens: list[str]) -> SpecialIds:
    """Return the special ids, given the contents of `tokenizer.json` and of the settings beside it."""
    id_of = {token: index for index, token in enumerate(tokens)}
    added = {token["content"]: token.get("special") for token in description.get("added_tokens") or ()}
    stated = _template_ids(description.get("post_processor"))
    stated["unknown"] = _unknown_ids(description["model"], id_of)
    found = SpecialIds({})
    for role, keys in _SETTINGS.items():
        named = [_content(settings[key]) for key in keys if key in settings]
        if ids := stated.get(role):
            found.ids[role] = ids[0]
            if len(ids) > 1:
                found.doubts[role] = f"the model's template has {' '.join(tokens[index] for index in ids)} there"
        elif named:  # A setting of null says that the model has no such token.
            if known := [id_of[name] for name in named if name in id_of]:
                found.ids[role] = known[0]
        elif usual := [name for name in _USUAL_SPELLINGS[role] if name in added]:
            found.ids[role] = id_of[usual[0]]
            if role in ("start", "end") and sum(map(bool, added.values())) > 1:
                found.doubts[role] = "no tokenizer_config.json names one among its several special tokens"
    if "unknown" in found.ids and not stated["unknown"]:
        found.unknown_is_nominal = tokens[found.ids["unknown"]] not in _USUAL_SPELLINGS["unknown"]
    return found


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the tokens that the settings name, such as `bos_token`. A chat template has them as variables."""
    named = {key: _content(value) for key, value in settings.items() if key.endswith("_token")}
    return {key: token for key, token in named.items() if token is not None}


def setting_names(role: Role) -> tuple[str, ...]:
    return _SETTINGS.get(role, ())


def _content(setting: Any) -> str | None:
    """Return the token of a setting, which is either the token or a mapping with its options."""
    token = setting.get("content") if isinstance(setting, dict) else setting
    return token if isinstance(token, str) else None


def _unknown_ids(model: Mapping[str, Any], id_of: Mapping[str, int]) -> list[int]:
    index = model["unk_id"] if "unk_id" in model else id_of.get(model.get("unk_token"))  # type: ignore[arg-type]
    return [] if index is None else [index]


def _template_ids(processor: Mapping[str, Any] | None) -> dict[Role, list[int]]:
    """Return the ids that a post-processor puts before and after a single text."""
    before: list[int] = []
    after: list[int] = []
    match processor:
        case {"cls": [_, start], "sep": [_, end]}:
            before, after = [start], [end]
        case {"single": pieces, "special_tokens": definitions}:
            side = before
            for piece in pieces:
                if "Sequence" in piece:
                    side = after
                else:
                    side.extend(definitions[piece["SpecialToken"]["id"]]["ids"])
        case {"processors": processors}:
            for ids in map(_template_ids, processors):
                before, after = ids["start"] + before, after + ids["end"]
    return {"start": before, "end": after}
