"""A spec does not say which feature is the label, so this module tells labels from users and items by their names."""

import re
from typing import Literal

from recordmill.schemas.spec import Spec

_LABEL_WORDS = frozenset({"label", "labels", "class", "classes"})
_ENTITY_WORDS = frozenset(
    {"id", "ids", "uid", "uuid", "key", "user", "users", "item", "items", "word", "words", "token", "tokens"}
)


def may_hold_labels(spec: Spec, name: str) -> bool:
    """Return whether a feature's values are worth comparing between the splits."""
    feature = spec.all_features[name]
    if len(spec.split_names) == 1 or feature.value_type not in ("int64", "string"):
        return False
    if kind_by_name(feature.from_ or name, name) == "label":
        return True
    return feature.value_type == "int64" and any(each.tokenizer is None for each in spec.vocabularies.values())


def kind_by_name(*names: str) -> Literal["label", "entity"] | None:
    """Return what the first telling name suggests. `class_id` is a label, and `userId` an entity."""
    for name in names:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
        if words & _LABEL_WORDS:
            return "label"
        if words & _ENTITY_WORDS:
            return "entity"
    return None
