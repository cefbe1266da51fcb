"""Pretrained tokenizers bring their own ids.

Each is kept as the bytes of its model file, which travel with the dataset.
"""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, Protocol

import numpy as np

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Pretrained, Role
from recordmill.transforms.kernels.arrays import Indices, Mask, offsets_from
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.text.special import SpecialIds, special_ids

_WORD_START = "\u2581"
_BYTE_LEVEL_SPACES = "ĠĊĉč"
"""How a byte-level tokenizer spells a space, a line feed, a tab and a carriage return."""


class Model(Protocol):
    def tokens(self) -> list[str]: ...
    def special(self, settings: Mapping[str, Any]) -> SpecialIds: ...
    def control_ids(self) -> list[int]: ...
    def continues_word(self) -> Mask | None: ...
    def encode(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, ids: list[int]) -> str: ...


class _HuggingFace:
    def __init__(self, content: bytes) -> None:
        import tokenizers

        self._content = content
        self._tokenizer = tokenizers.Tokenizer.from_str(content.decode()).compile()

    def tokens(self) -> list[str]:
        known = {index: token for token, index in self._tokenizer.get_vocab().items()}
        return [known.get(index, f"<unused id {index}>") for index in range(max(known) + 1)]

    def special(self, settings: Mapping[str, Any]) -> SpecialIds:
        return special_ids(json.loads(self._content), settings, self.tokens())

    def control_ids(self) -> list[int]:
        return [index for index, token in self._tokenizer.added_tokens.items() if token.special]

    def continues_word(self) -> Mask | None:
        description, tokens = json.loads(self._content), self.tokens()
        model = description.pop("model")
        parts = json.dumps({name: part for name, part in description.items() if name != "added_tokens"})
        if prefix := model.get("continuing_subword_prefix"):
            continues = _start_with(tokens, prefix)
        elif model.get("byte_level") or '"ByteLevel"' in parts:
            continues = ~_start_with(tokens, *_BYTE_LEVEL_SPACES)
        elif '"Metaspace"' in parts or json.dumps(_WORD_START) in parts:
            continues = ~_start_with(tokens, _WORD_START)
        else:
            return None
        continues[list(self._tokenizer.added_tokens)] = False
        return continues

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class _SentencePiece:
    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._model: Any = sentencepiece.SentencePieceProcessor(model_proto=content)

    def tokens(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.get_piece_size())))

    def special(self, settings: Mapping[str, Any]) -> SpecialIds:
        model = self._model
        ids: dict[Role, int] = {
            "pad": model.pad_id(),
            "unknown": model.unk_id(),
            "start": model.bos_id(),
            "end": model.eos_id(),
        }
        return SpecialIds({role: index for role, index in ids.items() if index >= 0})

    def control_ids(self) -> list[int]:
        return np.flatnonzero(self._model.is_control(list(range(self._model.get_piece_size())))).tolist()

    def continues_word(self) -> Mask | None:
        return ~_start_with(self.tokens(), _WORD_START)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode(texts, num_threads=1) if texts else []

    def decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)


def _start_with(tokens: list[str], *prefixes: str) -> Mask:
    return np.array([token.startswith(prefixes) for token in tokens])


def open_model(options: Pretrained, content: bytes) -> Model:
    extra = "huggingface" if options.huggingface else "sentencepiece"
    require_extra(extra, f"the {extra} tokenizer")
    try:
        return _HuggingFace(content) if options.huggingface else _SentencePiece(content)
    except Exception as error:  # Both libraries raise plain exceptions for a file of another kind.
        raise SpecError(f"{options.huggingface or options.sentencepiece} is not a {extra} model: {error}") from None


def encode_texts(model: Model, texts: list[str]) -> tuple[Indices, Indices]:
    """Return the offsets of each text's ids, and the ids.

    Only a few texts are encoded at a time, so that few of Python's integers exist at once.
    """
    lengths, ids = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for start in range(0, len(texts), 1024):
        rows = model.encode(texts[start : start + 1024])
        lengths.append(np.fromiter(map(len, rows), np.int64, len(rows)))
        ids.append(np.fromiter(chain.from_iterable(rows), np.int64, lengths[-1].sum()))
    return offsets_from(np.concatenate(lengths)), np.concatenate(ids)
