"""Heuristics for the label checks: which features are labels, and which values nearly equal a label."""

import re
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import is_list
from recordmill.transforms.text.ids import to_normalized_text
from recordmill.transforms.text.vocabulary import Vocabulary

MAX_LABELS = 1000
"""A feature with more distinct values counts as a label only if its name suggests one."""
_LABEL_WORDS = frozenset({"label", "labels", "class", "classes"})
_ENTITY_WORDS = frozenset(
    {"id", "ids", "uid", "uuid", "key", "user", "users", "item", "items", "word", "words", "token", "tokens"}
)


def normalize_labels(labels: pa.Array) -> pa.Array:
    """Remove what two files often write differently in a label: case, spaces, quotes and a final full stop."""
    joined = pc.replace_substring_regex(labels, r"""[\s\pZ"'`‘’“”]+""", "")
    return pc.replace_substring(pc.utf8_lower(pc.utf8_upper(pc.replace_substring_regex(joined, r"\.$", ""))), "ß", "ss")


def find_near_labels(values: pa.Array, vocabulary: Vocabulary) -> list[str]:
    """Return the distinct values that are not in the vocabulary, but nearly equal one of its labels."""
    while is_list(values.type):
        values = values.flatten()
    texts = pc.unique(to_normalized_text(values.drop_null(), vocabulary.options)[0])
    near = texts.filter(pc.is_in(normalize_labels(texts), normalize_labels(vocabulary.tokens)))
    return near.filter(pc.invert(pc.is_in(near, vocabulary.tokens))).to_pylist()


def may_hold_labels(spec: Spec, name: str) -> bool:
    """Return whether a feature's values are worth comparing between the splits."""
    feature = spec.all_features[name]
    if len(spec.split_names) == 1 or feature.value_type not in ("int64", "string"):
        return False
    if guess_kind_from_name(feature.from_ or name, name) == "label":
        return True
    return feature.value_type == "int64" and any(each.tokenizer is None for each in spec.vocabularies.values())


def guess_kind_from_name(*names: str) -> Literal["label", "entity"] | None:
    """Guess from the first informative name whether a feature is a label (`class_id`) or an entity (`userId`).

    A spec does not say which feature is the label.
    """
    for name in names:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
        if words & _LABEL_WORDS:
            return "label"
        if words & _ENTITY_WORDS:
            return "entity"
    return None
