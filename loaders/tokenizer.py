"""Text to a feature's ids and back, by the code and the settings that the build used."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import check_names
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.id_steps import IdOptions, TextOptions, Tokenize
from recordmill.schemas.manifest import IdSource, Manifest
from recordmill.transforms.kernels.arrays import (
    STRING,
    canonical,
    depth_of,
    leaf_type,
    list_array,
    offsets_from,
    parents_of,
)
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.written import with_written
from recordmill.transforms.text.files import load_vocabulary
from recordmill.transforms.text.ids import to_ids
from recordmill.transforms.text.sequences import Sequences

if TYPE_CHECKING:
    from recordmill.loaders.preparation import Preparation

_NO_CHAT = "this feature holds chats; give each as a list of {'role': ..., 'content': ...}"


@dataclass(frozen=True)
class Encoded:
    ids: pa.Array
    faults: list[Fault]


class FeatureIds:
    """A feature's vocabulary, and how its ids were made from a column."""

    def __init__(self, folder: str, manifest: Manifest, name: str) -> None:
        check_names("feature", [name], manifest.all_features)
        info = manifest.all_features[name]
        if info.vocabulary is None:
            others = ", ".join(repr(other) for other, found in manifest.all_features.items() if found.vocabulary)
            raise SpecError(f"the feature {name!r} holds no ids of a vocabulary; those that do: {others or 'none'}")
        self.vocabulary = load_vocabulary(folder, info.vocabulary).as_built_by(manifest.release)
        self.options = info.ids.options if info.ids else IdOptions()
        self.text = (info.ids and info.ids.text) or TextOptions()
        self.is_pair = info.ids is not None and info.ids.second_column is not None
        self._completes = info.ids is not None and info.ids.completes
        self.holds_several = manifest.is_packed or self.is_pair or bool(self.text.chat)
        """Whether a record's ids go on after their first end token."""
        splitless = self.vocabulary.options.tokenizer in (None, "none")
        self.whole = splitless or (info.ids is not None and info.ids.step == "lookup")
        self.takes_tokens = self.text.words or (self.whole and (name in manifest.feature_lists or bool(info.shape)))
        """Whether a record's ids come from a list of ready-made tokens."""
        self.preparation: Preparation | None = None
        """The earlier steps that changed the text."""
        self._obstacle = self._prepare(folder, manifest, info.ids)
        self._name, self._is_derived = name, info.ids is not None and info.ids.derived

    def _prepare(self, folder: str, manifest: Manifest, source: IdSource | None) -> str | None:
        """Load the earlier steps, or return why one value cannot give the stored ids."""
        if source is None:
            return "a later step made it from ids"
        if function := next((step.name for step in manifest.steps if step.name.endswith("] python")), None):
            return f"{function} may change its text or its ids"
        if self.text.tools:
            return f"a chat's text also depends on the column {self.text.tools!r}"
        is_needed = source.derived or self.text.chat  # A chat's nulls count only if they did in the source.
        if is_needed or (self.whole and not self.takes_tokens):
            from recordmill.loaders.preparation import NotRepeatable, Preparation
            from recordmill.transforms.plan.stored import StoredRecipe

            try:
                preparation = Preparation(StoredRecipe(folder, os.getcwd(), manifest.release), source)
            except NotRepeatable as error:
                return str(error) if source.derived else None
            self.preparation = preparation if is_needed or preparation.converts else None
        return None

    def check_repeatable(self) -> None:
        if self._obstacle:
            raise SpecError(
                f"one value does not give the ids in {self._name!r}, since {self._obstacle}; use `transform`, which "
                "takes whole rows, or `Tokenizer.encode(value, other_steps=False)` for a value that needs no other step"
            )

    def encode(self, columns: list[pa.Array], *, other_steps: bool = True) -> Encoded:
        """Return the ids of each value, or of each pair. With `every`, a value has a list of windows."""
        faults: list[Fault] = []
        if other_steps and self.preparation:
            columns, faults = self.preparation.apply(columns)
        for column in columns:
            self._check_kind(column.type)
        encoded = self._encode(*columns)
        return Encoded(encoded.ids, [*faults, *encoded.faults])

    def _encode(self, column: pa.Array, second: pa.Array | None = None) -> Encoded:
        if not self.is_pair and self.text == TextOptions():
            encoded = to_ids(column, self.vocabulary, self.options, whole=self.whole)
            return Encoded(encoded.ids, encoded.faults)
        columns = {"text": column}
        if self.is_pair:
            columns = {"first": column, "second": pa.nulls(len(column)) if second is None else second}
        names = {"from": list(columns), "to": "ids", "vocabulary": "", "loss_mask": "loss" if self._completes else None}
        options = Tokenize.model_validate(self.options.model_dump() | self.text.model_dump() | names)
        sequences = Sequences(columns, self.vocabulary, options)
        if not options.every:
            return Encoded(sequences.made().columns["ids"], sequences.faults)
        offsets = offsets_from(sequences.windows)
        rows = parents_of(offsets)
        windows = sequences.made(rows, np.arange(len(rows)) - offsets[rows]).columns["ids"]
        return Encoded(list_array(offsets, windows), sequences.faults)

    def columns_of(self, values: list[Any]) -> list[pa.Array]:
        """A caller's values as the columns for `encode`. Where pairs are expected, a text alone is a first text."""
        sides = [values]
        if self.is_pair:
            if self._completes and any(isinstance(value, str | bytes) for value in values):
                raise InputError("this feature holds prompts with their completions; give each as (prompt, completion)")
            pairs = [(value, None) if value is None or isinstance(value, str | bytes) else value for value in values]
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise InputError("this feature holds pairs; give each as (first, second)")
            sides = [[pair[0] for pair in pairs], [pair[1] for pair in pairs]]
        if self.text.chat:
            texts = (value for side in sides for value in side if isinstance(value, str))
            if not self._is_derived and not all(text.lstrip().startswith("[") for text in texts):
                raise InputError(_NO_CHAT)
            sides = [with_written(side) for side in sides]
        try:
            return [canonical(pa.array(side)) for side in sides]
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"the values are of different kinds: {error}") from None
        except UnicodeEncodeError:
            raise InputError("a text holds half of a surrogate pair, which is no character") from None

    def _check_kind(self, kind: pa.DataType) -> None:
        if pa.types.is_null(leaf := leaf_type(kind)):
            return
        if self.text.chat and not (kind == STRING or (depth_of(kind) == 1 and pa.types.is_struct(leaf))):
            raise InputError(_NO_CHAT)
        if self.text.words and not depth_of(kind):
            raise InputError("this feature holds the ids of words; give a list of words in place of each text")
        if (self.is_pair or self.text.every) and depth_of(kind) > self.takes_tokens:
            raise InputError("this feature needs one text where a value has a list; `encode_batch` takes many values")


def open_tokenizer(folder: str, manifest: Manifest, name: str) -> "Tokenizer":
    return Tokenizer(FeatureIds(folder, manifest, name))


class Tokenizer:
    """What `Dataset.tokenizer` gives. It can be pickled, and then needs the dataset no more."""

    def __init__(self, ids: FeatureIds) -> None:
        self._ids = ids

    @property
    def size(self) -> int:
        return self._ids.vocabulary.id_count

    @functools.cached_property
    def tokens(self) -> list[str]:
        """Item N is the token with id N."""
        return self._ids.vocabulary.tokens.to_pylist()

    @property
    def special_ids(self) -> dict[str, int]:
        """Those of `pad`, `unknown`, `start`, `end`, `number` and `mask` that the vocabulary has."""
        return {str(role): index for role, index in self._ids.vocabulary.special.items()}

    def encode(self, value: Any, *, other_steps: bool = True) -> Any:
        """What the build made of such a value: a list of ids for a text, an id for a label, and a list for a list.

        The value is a pair of texts, a list of words or a list of messages if the step read one of those. If
        `derive` or `fill` prepared it, give the source's value: those steps are repeated. Where one value is not
        enough, `SpecError` names `transform`. `other_steps=False` runs the `tokenize` or `lookup` step alone.
        """
        return self.encode_batch([value], other_steps=other_steps)[0]

    def encode_batch(self, values: Iterable[Any], *, other_steps: bool = True) -> list[Any]:
        """`encode` for many values, and much faster than one by one."""
        if isinstance(values, str | bytes):
            raise SpecError("`encode_batch` takes a list of values; `encode` takes one")
        if other_steps:
            self._ids.check_repeatable()
        encoded = self._ids.encode(self._ids.columns_of(list(values)), other_steps=other_steps)
        for fault in encoded.faults:
            raise InputError(fault.describe(fault.rows[0]))
        return encoded.ids.to_pylist()

    def decode(self, ids: Any, *, whole: bool | None = None) -> str:
        """The text of one id or a sequence of them, up to the end token and without padding and the start token.

        With `whole`, every token but the padding is shown. That is the default for pairs, chats and packed records.
        """
        whole = self._ids.holds_several if whole is None else whole
        numbers = np.asarray(ids)
        if sum(length > 1 for length in numbers.shape) > 1:
            raise SpecError(f"`decode` takes one sequence of ids, but got an array of shape {numbers.shape}")
        try:
            return self._ids.vocabulary.decode(numbers.ravel().tolist(), whole=whole)
        except ValueError as error:
            raise InputError(str(error)) from None
