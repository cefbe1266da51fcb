"""Conversion between text and a feature's ids, with the same code and settings as the build."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import check_names
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.manifest import IdSource, Manifest
from recordmill.schemas.steps.tokenize import IdOptions, TextOptions, Tokenize
from recordmill.transforms.kernels.arrays import (
    STRING,
    canonical,
    depth_of,
    leaf_type,
    list_array,
    offsets_from,
    parents_of,
)
from recordmill.transforms.rows.raw_json import attach_raw_json
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.text.ids import to_ids
from recordmill.transforms.text.sequences import Sequences
from recordmill.transforms.text.vocabulary_files import load_vocabulary

if TYPE_CHECKING:
    from recordmill.loaders.preparation import Preparation

_NO_CHAT = "this feature holds chats; give each as a list of {'role': ..., 'content': ...}"


@dataclass(frozen=True)
class Encoded:
    """The ids of some values, and the errors of the values that the build would have rejected."""

    ids: pa.Array
    row_errors: list[RowError]


class FeatureIds:
    """A feature's vocabulary and tokenizing options. It encodes Arrow columns, for `Tokenizer` and the commands."""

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
        """Whether a record's ids can continue after an end token, as in pairs, chats and packed records."""
        splitless = self.vocabulary.options.tokenizer in (None, "none")
        self.whole = splitless or (info.ids is not None and info.ids.step == "lookup")
        """Whether each value is one token, rather than a text to split."""
        self.takes_tokens = self.text.words or (self.whole and (name in manifest.feature_lists or bool(info.shape)))
        """Whether a record's ids come from a list of tokens that is already split."""
        self.preparation: Preparation | None = None
        """The earlier steps that changed the text."""
        self._why_not_repeatable = self._prepare(folder, manifest, info.ids)
        self._name, self._is_derived = name, info.ids is not None and info.ids.derived

    def _prepare(self, folder: str, manifest: Manifest, source: IdSource | None) -> str | None:
        """Set `preparation` if needed. Return the reason why a single value cannot give the stored ids, if any."""
        if source is None:
            return "a later step made it from ids"
        if function := next((step.name for step in manifest.steps if step.name.endswith("] python")), None):
            return f"{function} may change its text or its ids"
        if self.text.tools:
            return f"a chat's text also depends on the column {self.text.tools!r}"
        is_needed = source.derived or self.text.chat  # A chat's nulls must be read as the source read them.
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
        """Raise `SpecError` if a single value is not enough to compute the stored ids."""
        if self._why_not_repeatable:
            raise SpecError(
                f"one value does not give the ids in {self._name!r}, since {self._why_not_repeatable}; "
                "use `transform`, which takes whole rows, or `Tokenizer.encode(value, other_steps=False)` "
                "for a value that needs no other step"
            )

    def encode(self, columns: list[pa.Array], *, other_steps: bool = True) -> Encoded:
        """Return the ids of each value, or of each pair. With `every`, a value has a list of windows."""
        row_errors: list[RowError] = []
        if other_steps and self.preparation:
            columns, row_errors = self.preparation.apply(columns)
        for column in columns:
            self._check_kind(column.type)
        encoded = self._encode(*columns)
        return Encoded(encoded.ids, [*row_errors, *encoded.row_errors])

    def _encode(self, column: pa.Array, second: pa.Array | None = None) -> Encoded:
        if not self.is_pair and self.text == TextOptions():
            encoded = to_ids(column, self.vocabulary, self.options, whole=self.whole)
            return Encoded(encoded.ids, encoded.row_errors)
        columns = {"text": column}
        if self.is_pair:
            columns = {"first": column, "second": pa.nulls(len(column)) if second is None else second}
        names = {"from": list(columns), "to": "ids", "vocabulary": "", "loss_mask": "loss" if self._completes else None}
        options = Tokenize.model_validate(self.options.model_dump() | self.text.model_dump() | names)
        sequences = Sequences(columns, self.vocabulary, options)
        if not options.every:
            return Encoded(sequences.model_inputs().columns["ids"], sequences.row_errors)
        offsets = offsets_from(sequences.windows)
        rows = parents_of(offsets)
        windows = sequences.model_inputs(rows, np.arange(len(rows)) - offsets[rows]).columns["ids"]
        return Encoded(list_array(offsets, windows), sequences.row_errors)

    def columns_of(self, values: list[Any]) -> list[pa.Array]:
        """Convert Python values to the columns for `encode`. For a feature of pairs, a lone text is a first text."""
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
            sides = [attach_raw_json(side) for side in sides]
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


class Tokenizer:
    """Converts between text and one feature's ids. It can be pickled, and then works without the dataset.

    Get one from `Dataset.tokenizer`.

    Args:
        ids: The feature's vocabulary and options.

    Example:
        tokenizer = dataset.tokenizer("source")
        tokenizer.decode(tokenizer.encode("Where is the station?"))
    """

    def __init__(self, ids: FeatureIds) -> None:
        self._ids = ids

    @property
    def size(self) -> int:
        """The number of ids, as an embedding table needs it."""
        return self._ids.vocabulary.id_count

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The tokens, in id order."""
        return self._ids.vocabulary.tokens.to_pylist()

    @property
    def special_ids(self) -> dict[str, int]:
        """The ids of `pad`, `unknown`, `start`, `end`, `number` and `mask`, where the vocabulary has them."""
        return {str(role): index for role, index in self._ids.vocabulary.special.items()}

    def encode(self, value: Any, *, other_steps: bool = True) -> Any:
        """Return the ids that the build gave such a value: a list for a text or a list, and one id for a label.

        Args:
            value: A text or a label, as the source has it. Pass a pair of texts, a list of words or a list of
                messages if the step read one of those.
            other_steps: Whether to first replay the `derive` and `fill` steps that prepared the value.

        Raises:
            InputError: The build would have rejected the value.
            SpecError: The ids depend on more than this value, so `Dataset.transform` is needed.

        Example:
            ids = tokenizer.encode("Where is the station?")
        """
        return self.encode_batch([value], other_steps=other_steps)[0]

    def encode_batch(self, values: Iterable[Any], *, other_steps: bool = True) -> list[Any]:
        """Encode many values at once, which is much faster than calling `encode` for each.

        Args:
            values: Values of the kind that `encode` takes.
            other_steps: As for `encode`.

        Example:
            first, second = tokenizer.encode_batch(["Good morning.", "Thank you."])
        """
        if isinstance(values, str | bytes):
            raise SpecError("`encode_batch` takes a list of values; `encode` takes one")
        if other_steps:
            self._ids.check_repeatable()
        encoded = self._ids.encode(self._ids.columns_of(list(values)), other_steps=other_steps)
        for row_error in encoded.row_errors:
            raise InputError(row_error.describe(row_error.rows[0]))
        return encoded.ids.to_pylist()

    def decode(self, ids: Any, *, whole: bool | None = None) -> str:
        """Return the text of some ids, up to the end token and without padding or the start token.

        Args:
            ids: One id, or one sequence of ids as a list, array or tensor.
            whole: Whether to show every token except padding. The default is True for pairs, chats and packed records.

        Example:
            text = tokenizer.decode(batch["source"][0])
        """
        whole = self._ids.holds_several if whole is None else whole
        numbers = np.asarray(ids)
        if sum(length > 1 for length in numbers.shape) > 1:
            raise SpecError(f"`decode` takes one sequence of ids, but got an array of shape {numbers.shape}")
        try:
            return self._ids.vocabulary.decode(numbers.ravel().tolist(), whole=whole)
        except ValueError as error:
            raise InputError(str(error)) from None
