"""Pretrained tokenizers bring their own ids.

Each is kept as the bytes of its model file, which travel with the dataset.
"""

import functools
import json
import re
import threading
from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Pretrained, Role, VocabularyOptions
from recordmill.transforms.kernels.arrays import Indices, Mask, empty, offsets_from
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.text.special import PairTemplate, SpecialIds, pair_template, special_ids
from recordmill.transforms.text.word_cache import WordCache

_WORTH_AN_ARRAY = 256
"""SentencePiece gives the ids of a text with fewer characters more quickly as a list."""
_WORTH_A_CACHE = 64 << 10
"""Fewer bytes of text than this, as when a request is served, go straight to the library."""
_WORD_START = "\u2581"
_BYTE_LEVEL_SPACES = "ĠĊĉč"
"""How a byte-level tokenizer spells a space, a line feed, a tab and a carriage return."""
_BYTE_OF_LETTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
"""Such a tokenizer spells the bytes that are not printable with the letters from U+0100 on, and the rest as Latin-1."""


Form = Literal["text", "word", "chat"]
"""What is encoded: a text, one word of a text, or a rendered chat, whose special tokens are always meant as such."""


class Model(Protocol):
    @property
    def pair_template(self) -> PairTemplate | None: ...
    @property
    def is_byte_level(self) -> bool: ...
    def word_cache(self, form: Form) -> WordCache | None: ...
    def tokens(self) -> list[str]: ...
    def token_bytes(self) -> list[bytes]: ...
    def special(self, settings: Mapping[str, Any]) -> SpecialIds: ...
    def control_ids(self) -> list[int]: ...
    def continues_word(self) -> Mask | None: ...
    def encode(self, texts: list[str], form: Form) -> tuple[Indices, Indices]:
        """Return how many ids each of some texts has, and all the ids."""

    def decode(self, ids: list[int]) -> str: ...


class _HuggingFace:
    def __init__(self, content: bytes, *, plain: bool) -> None:
        import tokenizers

        self._content, self._plain = content, plain
        self._tokenizer = tokenizers.Tokenizer.from_str(content.decode()).compile()
        self._local = threading.local()

    @functools.cached_property
    def _outline(self) -> dict[str, Any]:
        """The contents of tokenizer.json without its lists of tokens."""
        description = json.loads(self._content)
        model = {key: value for key, value in description["model"].items() if key not in ("vocab", "merges")}
        return description | {"model": model, "added_tokens": None}

    @functools.cached_property
    def _word_tokenizer(self) -> Any:
        """A byte-level tokenizer knows a word's start by the space before it, so this one adds that space."""
        import tokenizers

        if not self.is_byte_level:
            return self._tokenizer
        tokenizer = tokenizers.Tokenizer.from_str(self._content.decode())
        tokenizer.piece_normalizer = tokenizer.piece_normalizer or tokenizers.piece_normalizers.PrefixSpace()
        return tokenizer.compile()

    @functools.cached_property
    def is_byte_level(self) -> bool:
        return bool(self._outline["model"].get("byte_level")) or '"ByteLevel"' in json.dumps(self._outline)

    @property
    def pair_template(self) -> PairTemplate | None:
        return pair_template(self._outline.get("post_processor"))

    @functools.cached_property
    def _cuts_words_alone(self) -> bool:
        """Whether it is BERT's kind of tokenizer, in which nothing reaches across a space."""
        outline, added = self._outline, self._tokenizer.added_tokens.values()
        kinds = [(outline.get(part) or {}).get("type") for part in ("normalizer", "pre_tokenizer")]
        is_wordpiece = "max_input_chars_per_word" in outline["model"]
        # Normalizing could put a space into a token that is not ASCII, and a text could then match it across one.
        are_plain = all(re.fullmatch("[!-~]+", token.content) for token in added)
        return kinds == ["BertNormalizer", "BertPreTokenizer"] and is_wordpiece and are_plain

    def word_cache(self, form: Form) -> WordCache | None:
        """Return this thread's cache, if the tokenizer gives the same ids word by word."""
        caches = vars(self._local)
        if form not in caches and self._cuts_words_alone:
            caches[form] = WordCache(functools.partial(_encode_by_library, self, form=form))
        return caches.get(form)

    def tokens(self) -> list[str]:
        known = {index: token for token, index in self._tokenizer.get_vocab().items()}
        return [known.get(index, f"<unused id {index}>") for index in range(max(known) + 1)]

    def token_bytes(self) -> list[bytes]:
        added, spell = self._tokenizer.added_tokens, _bytes_of_byte_level if self.is_byte_level else _bytes_of_piece
        return [token.encode() if index in added else spell(token) for index, token in enumerate(self.tokens())]

    def special(self, settings: Mapping[str, Any]) -> SpecialIds:
        return special_ids(json.loads(self._content), settings, self.tokens())

    def control_ids(self) -> list[int]:
        return [index for index, token in self._tokenizer.added_tokens.items() if token.special]

    def continues_word(self) -> Mask | None:
        tokens, parts = self.tokens(), json.dumps(self._outline)
        if prefix := self._outline["model"].get("continuing_subword_prefix"):
            continues = _start_with(tokens, prefix)
        elif self.is_byte_level:
            continues = ~_start_with(tokens, *_BYTE_LEVEL_SPACES)
        elif '"Metaspace"' in parts or json.dumps(_WORD_START) in parts:
            continues = ~_start_with(tokens, _WORD_START)
        else:
            return None
        continues[list(self._tokenizer.added_tokens)] = False
        return continues

    def encode(self, texts: list[str], form: Form) -> tuple[Indices, Indices]:
        tokenizer = self._word_tokenizer if form == "word" else self._tokenizer
        plain = self._plain and form != "chat"
        encodings = tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=plain, padding=None, truncation=None
        )
        return _joined([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class _SentencePiece:
    pair_template = None
    is_byte_level = False

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._model: Any = sentencepiece.SentencePieceProcessor(model_proto=content)

    def word_cache(self, form: Form) -> None:
        return None

    def tokens(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.get_piece_size())))

    def token_bytes(self) -> list[bytes]:
        return list(map(_bytes_of_piece, self.tokens()))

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

    def encode(self, texts: list[str], form: Form) -> tuple[Indices, Indices]:
        if sum(map(len, texts)) > _WORTH_AN_ARRAY * len(texts):
            return _joined(self._model.encode(texts, return_type="numpy", num_threads=1))
        rows = self._model.encode(texts, num_threads=1)
        return np.fromiter(map(len, rows), np.int64, len(rows)), np.fromiter(chain.from_iterable(rows), np.int64)

    def decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)


def _joined(rows: list[NDArray[Any]]) -> tuple[Indices, Indices]:
    return np.fromiter(map(len, rows), np.int64, len(rows)), np.concatenate(rows, dtype=np.int64)


def _bytes_of_byte_level(token: str) -> bytes:
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")


def _bytes_of_piece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace(_WORD_START, " ").encode()


def _start_with(tokens: list[str], *prefixes: str) -> Mask:
    return np.array([token.startswith(prefixes) for token in tokens])


def open_model(options: VocabularyOptions, content: bytes) -> Model:
    require_extra(library := str(options.library), f"the {library} tokenizer")
    try:
        if library == "huggingface":
            return _HuggingFace(content, plain=options.special_in_text == "plain")
        return _SentencePiece(content)
    except Exception as error:  # Both libraries raise plain exceptions for a file of another kind.
        name = options.tokenizer.location if isinstance(options.tokenizer, Pretrained) else "the stored model"
        raise SpecError(f"{name} is not a {library} model: {error}") from None


def encode_texts(model: Model, texts: pa.Array, form: Form = "text") -> tuple[Indices, Indices]:
    """Return the offsets of each text's ids, and the ids."""
    if texts.nbytes >= _WORTH_A_CACHE and (cache := model.word_cache(form)):
        return cache.encode(texts)
    return _encode_by_library(model, texts, form)


def _encode_by_library(model: Model, texts: pa.Array, form: Form) -> tuple[Indices, Indices]:
    """Encode only a few texts at a time, so that few of Python's objects exist at once."""
    lengths, ids = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for start in range(0, len(texts), 1024):
        some_lengths, some_ids = model.encode(texts[start : start + 1024].to_pylist(), form)
        lengths.append(some_lengths)
        ids.append(some_ids)
    offsets = offsets_from(np.concatenate(lengths))
    return offsets, np.concatenate(ids, out=empty(offsets[-1]))
