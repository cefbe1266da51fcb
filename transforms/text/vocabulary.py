"""A finished vocabulary holds its tokens in id order, and says how text becomes those ids and back."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError
from recordmill.schemas.migration import has_old_defaults
from recordmill.schemas.vocabularies import Role, UnknownBuckets, VocabularyOptions
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, Mask, mask_of
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.pretrained import Model, open_model
from recordmill.transforms.text.table import TokenTable

_NOT_IN_A_LINE = r"[\r\n\x00]|^\x{feff}"


@dataclass(frozen=True)
class Vocabulary:
    options: VocabularyOptions
    tokens: pa.Array
    special: dict[Role, int]
    reserved: int = 0
    """How many of the first tokens are reserved."""
    counts: Indices | None = None
    """For a counted vocabulary, how often each token was seen."""
    model_file: bytes | None = None
    doubts: dict[Role, str] = field(default_factory=dict)
    """For a pretrained tokenizer: why the id of a special token may not be the one that is meant."""
    unknown_is_nominal: bool = False
    """Whether the model only calls a token such as <|endoftext|> its unknown one. In a text, that token is known."""
    chat_template: str | None = None
    tool_template: str | None = None
    """The chat template that the model has for chats with tools, if that is another."""
    chat_tokens: dict[str, str] = field(default_factory=dict)
    """The tokens that the model's settings name for its chat template, such as `bos_token`."""
    bucket_ids: Sequence[int] = ()
    """Once a stable vocabulary has grown past its buckets: their first and last id. Placeholder tokens fill those."""
    lenient: bool = False
    """Whether it serves a version from before 0.3.0, which took special tokens, empty labels and lost words."""

    @classmethod
    def of(cls, options: VocabularyOptions, tokens: pa.Array, *, masked: bool = False, **others: Any) -> "Vocabulary":
        """Return a vocabulary of `tokens`, whose special tokens are found by their spelling.

        The mask token is one of them only if the options name it or the ids are to be `masked`.
        """
        roles: list[Role] = ["pad", "unknown", "start", "end"]
        if options.digits == "token":
            roles.append("number")
        if masked or "mask" in options.special:
            roles.append("mask")
        spellings = pa.array([options.spelling(role) for role in roles], STRING)
        ids = np.flatnonzero(pc.is_in(tokens, spellings).to_numpy(zero_copy_only=False))
        found = {tokens[index].as_py(): int(index) for index in ids[::-1]}
        special = {role: found[options.spelling(role)] for role in roles if options.spelling(role) in found}
        return cls(options, tokens, special, **others)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    def as_built_by(self, release: str) -> "Vocabulary":
        """Return the vocabulary with the behaviour that it had in a release."""
        return self._lenient if has_old_defaults(release) else self

    @functools.cached_property
    def _lenient(self) -> "Vocabulary":
        return replace(self, lenient=True)

    @property
    def special_in_text(self) -> str:
        """Return what becomes of a special token in a text: `special`, `plain` or `reject`."""
        return self.options.special_in_text or ("special" if self.lenient else "reject")

    @functools.cached_property
    def empty_is_missing(self) -> bool:
        """Return whether it is a label set that has no id for empty text, not even an unknown one."""
        if self.lenient or self.options.tokenizer is not None or self.unknown_policy != "reject":
            return False
        return self.options.counted or pc.index(self.tokens, "").as_py() < 0

    @property
    def unknown_id(self) -> int | None:
        """Return the id that stands for unknown text, if there is one."""
        return None if self.unknown_is_nominal else self.special.get("unknown")

    @property
    def id_count(self) -> int:
        """Return how many different ids there can be: those of the tokens, and the buckets for unknown ones."""
        return max(len(self), self.first_bucket + self.options.buckets)

    @property
    def first_bucket(self) -> int:
        return self.bucket_ids[0] if self.bucket_ids else len(self)

    @property
    def unknown_policy(self) -> str:
        if isinstance(self.options.unknown, UnknownBuckets):
            return "buckets"
        return self.options.unknown or ("reject" if self.unknown_id is None else "token")

    @functools.cached_property
    def model(self) -> Model | None:
        return open_model(self.options, self.model_file) if self.model_file else None

    @functools.cached_property
    def text_options(self) -> VocabularyOptions:
        """Return the options that prepare a text. WordPiece lowers it itself, once it has found the special tokens."""
        return self.options.model_copy(update={"lowercase": False}) if self.options.is_wordpiece else self.options

    @functools.cached_property
    def token_bytes(self) -> pa.Array:
        """Return the bytes that each token usually stands for."""
        return pa.array(self.model.token_bytes(), BINARY) if self.model else self.tokens.cast(BINARY)

    @functools.cached_property
    def is_control(self) -> Mask:
        """Return for each id whether it is one of a model's special tokens, other than the one for unknown text."""
        found = np.zeros(len(self), np.bool_)
        found[[index for index in (self.model.control_ids() if self.model else ()) if index != self.unknown_id]] = True
        return found

    @functools.cached_property
    def is_special(self) -> Mask:
        """Return for each id whether it is one of a model's special tokens, the unknown one included."""
        found = np.zeros(len(self), np.bool_)
        found[self.model.control_ids() if self.model else []] = True
        return found

    def pattern_of(self, chosen: Mask) -> str:
        """Return a pattern for any of some tokens, which both Python and Arrow read."""
        tokens = sorted(self.tokens.filter(chosen).to_pylist(), key=len, reverse=True)
        return "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", token) for token in tokens) or r"[^\s\S]"

    @functools.cached_property
    def all_special_ids(self) -> Indices:
        """Return the sorted ids that stand for no text: the roles but <num>, reserved tokens and a model's own."""
        ids = {*self.special.values(), *(self.model.control_ids() if self.model else ())}
        if self.options.tokenizer is not None:
            ids.update(range(self.reserved))
        return np.array(sorted(ids - {self.special.get("number")}), np.int64)

    @functools.cached_property
    def continues_word(self) -> Mask | None:
        """Return for each id whether it continues the word before it, or None if the tokens do not tell."""
        continues = self.model.continues_word() if self.model else None
        if continues is not None:
            continues[self.all_special_ids] = False
        return continues

    @functools.cached_property
    def table(self) -> TokenTable:
        """Return a table of the id of every token that text can spell.

        Reserved labels, such as a tag set's O, are among them.
        """
        spelled = np.ones(len(self), np.bool_)
        spelled[list(self.special.values())] = False
        spelled[self.first_bucket : self.first_bucket + self.options.buckets] = False
        if self.options.tokenizer is not None:
            spelled[: self.reserved] = False
        if self.options.special_in_text == "plain":
            spelled[self.is_control] = False
        elif not self.lenient:
            spelled[self.is_special] = True
        ids = np.flatnonzero(spelled)
        return TokenTable(Spans.of(self.tokens)[ids], ids)

    @functools.cached_property
    def unlisted_ids(self) -> Indices:
        """Return the ids of the tokens that a line of text cannot hold."""
        is_empty = pc.equal(pc.binary_length(self.tokens), 0)
        return np.flatnonzero(mask_of(pc.or_(is_empty, pc.match_substring_regex(self.tokens, _NOT_IN_A_LINE))))

    @functools.cached_property
    def is_uncased(self) -> bool:
        """Return whether it is a vocab.txt with small letters but no capitals."""
        if not self.options.is_wordpiece:
            return False
        lower, upper = (mask_of(pc.match_substring_regex(self.tokens, first)).any() for first in ("^[a-z]", "^[A-Z]"))
        return bool(lower and not upper)

    def require(self, role: Role, purpose: str) -> int:
        if role == "mask" and role not in self.special and self.model and role in (own := self.model.special({}).ids):
            # A borrowed vocabulary has not noted its mask token if its own dataset had no use for one.
            return own[role]
        if role not in self.special:
            raise SpecError(
                f"{purpose} needs the token {self.options.spelling(role)!r}, which the vocabulary lacks; "
                f"add it, or name the one to use with `special: {{{role}: ...}}`"
            )
        return self.special[role]

    def decode(self, ids: Sequence[int], *, whole: bool = False) -> str:
        """Return the text of the ids up to the end token, without padding and the start token.

        If `whole`, every token is shown but the padding at the end.
        """
        start, end, pad = (self.special.get(role) for role in ("start", "end", "pad"))
        body = [int(index) for index in ids if index >= 0]
        if whole:
            # Where the end token also pads, the first of the run may be meant.
            while body[-1:] == [pad] and (pad != end or body[-2:] == [pad, pad]):
                body.pop()
        else:
            body = body[1:] if body[:1] == [start] else body
            body = body[: body.index(end)] if end in body else body
            body = [index for index in body if index not in (pad, start)]
        return self.text_of(body, whole=whole)

    def text_of(self, body: list[int], *, whole: bool = True) -> str:
        """Return the text of exactly these ids. Unless `whole`, SentencePiece leaves its control tokens out."""
        if outside := [index for index in body if index >= self.id_count]:
            raise ValueError(f"id {outside[0]} is outside the vocabulary, which has {self.id_count} tokens")
        if self.model and whole and self.options.library == "sentencepiece":
            # SentencePiece itself leaves its control tokens out.
            runs = [(hidden, list(run)) for hidden, run in groupby(body, self.is_control.__getitem__)]
            texts = [self.tokens.take(run).to_pylist() if hidden else [self.model.decode(run)] for hidden, run in runs]
            return " ".join(chain.from_iterable(texts))
        if self.model:
            return self.model.decode(body)
        joiner = "" if self.options.tokenizer in ("characters", "jieba") else " "
        buckets = range(self.first_bucket, self.first_bucket + self.options.buckets)
        ids = pa.array([None if index in buckets else index for index in body], pa.int64())
        return joiner.join(self.tokens.take(ids).fill_null(self.options.spelling("unknown")).to_pylist())
