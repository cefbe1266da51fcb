"""Text to a feature's ids and back, by the code and the settings that the build used."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import check_names
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.steps import IdOptions
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.text.files import load_vocabulary
from recordmill.transforms.text.ids import Encoded, to_ids


class FeatureIds:
    """A feature's vocabulary, and how its ids were made from a column."""

    def __init__(self, folder: str, manifest: Manifest, name: str) -> None:
        check_names("feature", [name], manifest.all_features)
        info = manifest.all_features[name]
        if info.vocabulary is None:
            others = ", ".join(repr(other) for other, found in manifest.all_features.items() if found.vocabulary)
            raise SpecError(f"the feature {name!r} holds no ids of a vocabulary; those that do: {others or 'none'}")
        self.vocabulary = load_vocabulary(folder, info.vocabulary)
        self.options = info.ids.options if info.ids else IdOptions()
        splitless = self.vocabulary.options.tokenizer in (None, "none")
        self.whole = splitless or (info.ids is not None and info.ids.step == "lookup")
        self.takes_tokens = self.whole and (name in manifest.feature_lists or bool(info.shape))
        """Whether a record's ids come from a list of ready-made tokens."""
        self.caveat = None
        """Why `encode` may not give what the feature holds."""
        if info.ids is None:
            self.caveat = f"a later step made {name!r} from ids; encoding repeats neither it nor the options before it"
        elif info.ids.derived:
            self.caveat = (
                f"a step such as `derive` made or changed {info.ids.column!r} before it became the ids in {name!r}; "
                "prepare text in the same way before encoding it"
            )

    def encode(self, column: pa.Array) -> Encoded:
        return to_ids(column, self.vocabulary, self.options, whole=self.whole)


def open_tokenizer(folder: str, manifest: Manifest, name: str) -> "Tokenizer":
    ids = FeatureIds(folder, manifest, name)
    if ids.caveat:
        warnings.warn(ids.caveat, stacklevel=3)
    return Tokenizer(ids)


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
        """Those of `pad`, `unknown`, `start`, `end` and `number` that the vocabulary has."""
        return {str(role): index for role, index in self._ids.vocabulary.special.items()}

    def encode(self, value: Any) -> Any:
        """What the build made of such a value: a list of ids for a text, an id for a label, and a list for a list."""
        return self.encode_batch([value])[0]

    def encode_batch(self, values: Iterable[Any]) -> list[Any]:
        """`encode` for many values, and much faster than one by one."""
        if isinstance(values, str | bytes):
            raise SpecError("`encode_batch` takes a list of values; `encode` takes one")
        encoded = self._ids.encode(canonical(pa.array(list(values))))
        for fault in encoded.faults:
            raise InputError(fault.describe(fault.rows[0]))
        return encoded.ids.to_pylist()

    def decode(self, ids: Any) -> str:
        """The text of one id or a sequence of them, up to the end token and without padding and the start token."""
        numbers = np.asarray(ids)
        if sum(length > 1 for length in numbers.shape) > 1:
            raise SpecError(f"`decode` takes one sequence of ids, but got an array of shape {numbers.shape}")
        try:
            return self._ids.vocabulary.decode(numbers.ravel().tolist())
        except ValueError as error:
            raise InputError(str(error)) from None
