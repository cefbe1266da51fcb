"""BERT's tokenizer is put together here from its vocab.txt, as the tokenizer.json that would describe it."""

import json
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Role, VocabularyOptions

_SPELLINGS: dict[Role, str] = {"pad": "[PAD]", "unknown": "[UNK]", "start": "[CLS]", "end": "[SEP]", "mask": "[MASK]"}
_LONGEST_WORD = 100
"""A word of more characters is unknown, as in transformers."""


def wordpiece_model(lines: list[str], options: VocabularyOptions, path: str) -> bytes:
    """Return the tokenizer.json for the lines of a vocab.txt. A repeated token has its last id, as in BERT's code."""
    ids = {token: index for index, token in enumerate(lines)}
    spellings = {role: options.special.get(role, usual) for role, usual in _SPELLINGS.items()}
    special = {role: token for role, token in spellings.items() if token in ids}
    if "unknown" not in special:
        raise SpecError(
            f"{path} has no line {spellings['unknown']}, which WordPiece needs for unknown words; it must have one "
            "token on each line, and `special: {unknown: ...}` names another spelling"
        )
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    description: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in dict.fromkeys(special.values())],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": bool(options.lowercase),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": None,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unknown"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": _LONGEST_WORD,
            "vocab": ids,
        },
    }
    if "start" in special and "end" in special:
        start, end = ([special[role], ids[special[role]]] for role in ("start", "end"))
        description["post_processor"] = {"type": "BertProcessing", "cls": start, "sep": end}
    return json.dumps(description, ensure_ascii=False).encode()
