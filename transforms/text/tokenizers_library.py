"""The calls that differ between the 0.2x releases of Hugging Face `tokenizers`, which transformers needs, and 1.x."""

import functools
import re
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.runtime.offload import share_cores
from recordmill.transforms.text.letter_words import Encode, LetterWords


class _Release1:
    """A tokenizer.json in tokenizers 1.x.

    Args:
        content: The text of the file.
        prefix_space: Whether each stretch of text between added tokens starts with a space.
    """

    is_slow = False

    def __init__(self, content: str, *, prefix_space: bool = False) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_str(content)
        if prefix_space and tokenizer.piece_normalizer is None:
            tokenizer.piece_normalizer = tokenizers.piece_normalizers.PrefixSpace()
        self.library = tokenizer.compile()
        self.added_tokens = self.library.added_tokens

    def encode(self, texts: list[str], *, plain: bool) -> tuple[Indices, Indices]:
        """Return the number of ids of each text, and all the ids. With `plain`, special tokens are ordinary text."""
        share_cores(tokenizers.get_max_threads, _set_max_threads)  # type: ignore[attr-defined,unused-ignore]
        encodings = self.library.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=plain, padding=None, truncation=None
        )
        rows: list[Any] = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        ids = np.frombuffer(bytearray().join(rows), rows[0].dtype)  # `np.concatenate` gives up the GIL for each row.
        return np.fromiter(map(len, rows), np.int64, len(rows)), ids.astype(np.int64, copy=False)

    def encode_byte_level_words(self, words: pa.Array, others: Encode) -> tuple[Indices, Indices]:
        """Return what `others` would for the words that a cache of GPT-2's kind lacks."""
        return others(words)


def _set_max_threads(count: int) -> None:
    """Limit the threads of tokenizers 1.x. Prefer its default, which follows later changes to the process's cores."""
    library: Any = tokenizers
    library.set_max_threads(None)
    if library.get_max_threads() != count:
        library.set_max_threads(count)


class _Release0:
    """The same in tokenizers 0.2x, where options are settings of the tokenizer and not arguments of a call."""

    is_slow = True
    """Its byte-level BPE is some fifty times slower than that of 1.x."""

    def __init__(self, content: str, *, prefix_space: bool = False) -> None:
        if re.match(r'\s*\{\s*"version"\s*:\s*"2\.', content):
            raise ValueError(f"its format needs tokenizers 1.x, and {tokenizers.__version__} is installed")
        self._content, self._prefix_space = content, prefix_space
        self.library = self._load(plain=False)
        self.added_tokens = dict(sorted(self.library.get_added_tokens_decoder().items()))

    @functools.cached_property
    def _plain_library(self) -> Any:
        return self._load(plain=True)

    def _load(self, *, plain: bool) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self._content)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = plain
        if self._prefix_space:
            stages = [tokenizers.pre_tokenizers.Metaspace(" ", "always", split=False), tokenizer.pre_tokenizer]
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([each for each in stages if each is not None])
        return tokenizer

    def encode(self, texts: list[str], *, plain: bool) -> tuple[Indices, Indices]:
        library = self._plain_library if plain else self.library
        rows = [encoding.ids for encoding in library.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(map(len, rows), np.int64, len(rows)), np.fromiter(chain.from_iterable(rows), np.int64)

    def encode_byte_level_words(self, words: pa.Array, others: Encode) -> tuple[Indices, Indices]:
        return self._letter_words.encode(words, others)

    @functools.cached_property
    def _letter_words(self) -> LetterWords:
        return LetterWords(self.library)


Tokenizer = _Release0 if tokenizers.__version__.startswith("0.") else _Release1
