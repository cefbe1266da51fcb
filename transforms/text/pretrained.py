"""One interface to the two tokenizer libraries, Hugging Face tokenizers and SentencePiece.

A model is kept as the bytes of its file, which is saved with the dataset.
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
from recordmill.transforms.text.special_tokens import PairTemplate, SpecialIds, find_special_ids, read_pair_template
from recordmill.transforms.text.word_cache import (
    Splitter,
    WordCache,
    is_like_bert,
    is_like_gpt,
    split_at_spaces,
    split_before_spaces,
)

_MAX_LENGTH_FOR_LISTS = 256
"""Up to this mean text length, SentencePiece returns lists faster than NumPy arrays."""
_MIN_BYTES_FOR_CACHE = 64 << 10
"""Smaller inputs, such as a served request, skip the word cache."""
_WORD_START = "\u2581"
_BYTE_LEVEL_SPACES = "ĠĊĉč"
"""A byte-level tokenizer's characters for space, line feed, tab and carriage return."""
_BYTE_OF_LETTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
"""A byte-level tokenizer writes unprintable bytes as the letters from U+0100 on, and the others as Latin-1."""


InputKind = Literal["text", "word", "chat"]
"""What is encoded: a text, one word of a text, or a rendered chat, whose special tokens are always special."""


class TokenizerModel(Protocol):
    """A tokenizer that has its own ids."""

    @property
    def pair_template(self) -> PairTemplate | None:
        """The special tokens around a pair of texts, if the model defines them."""

    @property
    def is_byte_level(self) -> bool: ...

    @property
    def splits_at_spaces(self) -> bool:
        """Whether white space only separates words, so that it belongs to no token."""

    @property
    def trims_offsets(self) -> bool:
        """Whether a token's offsets leave out the spaces that it starts or ends with, as RoBERTa's do."""

    def word_cache(self, kind: InputKind) -> WordCache | None:
        """Return this thread's cache, or None unless encoding word by word gives the same ids."""

    def tokens(self) -> list[str]:
        """Return all tokens in id order."""

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of text that each token usually stands for."""

    def special_ids(self, config: Mapping[str, Any]) -> SpecialIds:
        """Return the id of each role, such as `pad`. `config` is the content of tokenizer_config.json."""

    def control_ids(self) -> list[int]:
        """Return the ids of the tokens that the model itself flags as special."""

    def continues_word(self) -> Mask | None:
        """Return for each id whether its token continues a word, or None if the tokens do not show that."""

    def encode(self, texts: list[str], kind: InputKind) -> tuple[Indices, Indices]:
        """Return the number of ids of each text, and all the ids. No special tokens are added."""

    def decode(self, ids: list[int]) -> str: ...


class _HuggingFace:
    """A model from a tokenizer.json. With `plain`, special tokens in a text are split like ordinary text."""

    def __init__(self, content: bytes, *, plain: bool) -> None:
        from recordmill.transforms.text.tokenizers_library import Tokenizer

        self._content, self._plain = content, plain
        self._tokenizer = Tokenizer(content.decode())
        self._local = threading.local()

    @functools.cached_property
    def _structure(self) -> dict[str, Any]:
        """The contents of tokenizer.json without its lists of tokens."""
        description = json.loads(self._content)
        model = {key: value for key, value in description["model"].items() if key not in ("vocab", "merges")}
        return description | {"model": model, "added_tokens": None}

    @functools.cached_property
    def _word_tokenizer(self) -> Any:
        """The tokenizer for single words. A byte-level one adds the space that marks the start of a word."""
        if not self.is_byte_level:
            return self._tokenizer
        return type(self._tokenizer)(self._content.decode(), prefix_space=True)

    @functools.cached_property
    def is_byte_level(self) -> bool:
        return bool(self._structure["model"].get("byte_level")) or '"ByteLevel"' in json.dumps(self._structure)

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        structure = json.dumps(self._structure)  # The second spelling is that of a file that tokenizers 1.x saved.
        return '"WhitespaceSplit"' in structure or '"whitespace_match": "any_unicode"' in structure

    @functools.cached_property
    def trims_offsets(self) -> bool:
        if self._structure.get("version") == "2.0":
            # tokenizers 1.x does not save the setting, which goes with RoBERTa's template.
            return self.is_byte_level and (template := self.pair_template) is not None and _is_like_roberta(template)
        return '"trim_offsets": true' in json.dumps(self._structure.get("post_processor"))

    @property
    def pair_template(self) -> PairTemplate | None:
        return read_pair_template(self._structure.get("post_processor"))

    @functools.cached_property
    def _word_splitter(self) -> Splitter | None:
        """How a cache may cut texts into words, or None if it would change the ids or save no time."""
        added = self._tokenizer.added_tokens.values()
        # Normalization could put a space into an added token that is not ASCII, which would then span words.
        if not all(re.fullmatch("[!-~]+", token.content) for token in added):
            return None
        if is_like_bert(self._structure):
            return split_at_spaces
        if self._tokenizer.is_slow and is_like_gpt(self._structure) and not any(token.rstrip for token in added):
            return split_before_spaces
        return None

    def word_cache(self, kind: InputKind) -> WordCache | None:
        caches = vars(self._local)
        if kind not in caches and self._word_splitter:
            encode = functools.partial(_encode_uncached, self, kind=kind)
            if self._word_splitter is split_before_spaces:
                encode = functools.partial(self._tokenizer.encode_byte_level_words, others=encode)
            caches[kind] = WordCache(self._word_splitter, encode)
        return caches.get(kind)

    def tokens(self) -> list[str]:
        return self._tokens

    @functools.cached_property
    def _tokens(self) -> list[str]:
        known = {index: token for token, index in self._tokenizer.library.get_vocab().items()}
        return [known.get(index, f"<unused id {index}>") for index in range(max(known) + 1)]

    def token_bytes(self) -> list[bytes]:
        added = self._tokenizer.added_tokens
        to_bytes = _bytes_of_byte_level if self.is_byte_level else _bytes_of_piece
        model = self._structure["model"]
        prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        return [
            token.encode() if index in added else to_bytes(token.removeprefix(prefix).removesuffix(suffix) or token)
            for index, token in enumerate(self.tokens())
        ]

    def special_ids(self, config: Mapping[str, Any]) -> SpecialIds:
        return find_special_ids(json.loads(self._content), config, self.tokens())

    def control_ids(self) -> list[int]:
        return [index for index, token in self._tokenizer.added_tokens.items() if token.special]

    def continues_word(self) -> Mask | None:
        tokens, structure = self.tokens(), json.dumps(self._structure)
        if prefix := self._structure["model"].get("continuing_subword_prefix"):
            continues = _start_with(tokens, prefix)
        elif self.is_byte_level:
            continues = ~_start_with(tokens, *_BYTE_LEVEL_SPACES)
        elif '"Metaspace"' in structure or json.dumps(_WORD_START) in structure:
            continues = ~_start_with(tokens, _WORD_START)
        else:
            return None
        continues[list(self._tokenizer.added_tokens)] = False
        return continues

    def encode(self, texts: list[str], kind: InputKind) -> tuple[Indices, Indices]:
        tokenizer = self._word_tokenizer if kind == "word" else self._tokenizer
        return tokenizer.encode(texts, plain=self._plain and kind != "chat")

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.library.decode(ids, skip_special_tokens=False)


class _SentencePiece:
    """A SentencePiece model, pretrained or trained by the build."""

    pair_template = None
    is_byte_level = trims_offsets = False

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._model: Any = sentencepiece.SentencePieceProcessor(model_proto=content)

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        return bool(self._model.encode("a  a") == self._model.encode("a a"))

    def word_cache(self, kind: InputKind) -> None:
        return None

    def tokens(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.get_piece_size())))

    def token_bytes(self) -> list[bytes]:
        return list(map(_bytes_of_piece, self.tokens()))

    def special_ids(self, config: Mapping[str, Any]) -> SpecialIds:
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

    def encode(self, texts: list[str], kind: InputKind) -> tuple[Indices, Indices]:
        if sum(map(len, texts)) > _MAX_LENGTH_FOR_LISTS * len(texts):
            return _flatten(self._model.encode(texts, return_type="numpy", num_threads=1))
        rows = self._model.encode(texts, num_threads=1)
        return np.fromiter(map(len, rows), np.int64, len(rows)), np.fromiter(chain.from_iterable(rows), np.int64)

    def decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)


def _is_like_roberta(template: PairTemplate) -> bool:
    return bool(template.end) and template.middle == template.end * 2


def _flatten(rows: list[NDArray[Any]]) -> tuple[Indices, Indices]:
    return np.fromiter(map(len, rows), np.int64, len(rows)), np.concatenate(rows, dtype=np.int64)


def _bytes_of_byte_level(token: str) -> bytes:
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")


def _bytes_of_piece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace(_WORD_START, " ").encode()


def _start_with(tokens: list[str], *prefixes: str) -> Mask:
    return np.array([token.startswith(prefixes) for token in tokens])


def load_model(options: VocabularyOptions, content: bytes) -> TokenizerModel:
    """Load a model from the bytes of its file, with the library that `options` names."""
    require_extra(library := str(options.library), f"the {library} tokenizer")
    try:
        return _compile_model(library, content, options.special_in_text == "plain")
    except Exception as error:  # Both libraries raise plain exceptions for a file of another kind.
        name = options.tokenizer.location if isinstance(options.tokenizer, Pretrained) else "the stored model"
        raise SpecError(f"{name} is not a {library} model: {error}") from None


@functools.lru_cache(maxsize=1)
def _compile_model(library: str, content: bytes, plain: bool) -> TokenizerModel:
    """The last model is kept, since a local build loads it to list its tokens, to check the spec and to encode."""
    return _HuggingFace(content, plain=plain) if library == "huggingface" else _SentencePiece(content)


def encode_texts(model: TokenizerModel, texts: pa.Array, kind: InputKind = "text") -> tuple[Indices, Indices]:
    """Return the offsets of each text's ids, and the ids."""
    if texts.nbytes >= _MIN_BYTES_FOR_CACHE and (cache := model.word_cache(kind)):
        return cache.encode(texts)
    return _encode_uncached(model, texts, kind)


def _encode_uncached(model: TokenizerModel, texts: pa.Array, kind: InputKind) -> tuple[Indices, Indices]:
    """Encode in chunks, so that few Python objects exist at once."""
    lengths, ids = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for start in range(0, len(texts), 1024):
        chunk_lengths, chunk_ids = model.encode(texts[start : start + 1024].to_pylist(), kind)
        lengths.append(chunk_lengths)
        ids.append(chunk_ids)
    offsets = offsets_from(np.concatenate(lengths))
    return offsets, np.concatenate(ids, out=empty(offsets[-1]))
