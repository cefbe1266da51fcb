"""Choose the value that pads each packed column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps.sequences import Pack
from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.kernels.arrays import is_text
from recordmill.transforms.steps.base.analysis import vocabulary_analysis
from recordmill.transforms.steps.base.column import ColumnInfo


@dataclass(frozen=True)
class Padding:
    options: Pack
    vocabularies: Mapping[str, str]
    """The vocabulary of each column that holds ids."""
    fills: Mapping[str, Any]
    """The columns' fills: that of their feature, or else that of their `ColumnInfo`, such as `labels.other`."""

    @classmethod
    def of(cls, options: Pack, spec: Spec) -> "Padding":
        """Start from the vocabularies and fills that the features name."""
        features = [(spec.column_of(name), feature) for name, feature in spec.all_features.items()]
        fills = {column: feature.fill for column, feature in features if feature.fill is not None}
        return cls(options, {column: each.vocabulary for column, each in features if each.vocabulary}, fills)

    def with_columns(self, columns: Mapping[str, ColumnInfo]) -> "Padding":
        """Add what the column graph knows about the packed columns."""
        unfilled = [name for name in columns if self.options.pads and name not in self.options.fill]
        found = {name: columns[name].vocabulary or self.vocabularies.get(name) for name in unfilled}
        others = {name: info.fill for name, info in columns.items() if info.fill is not None}
        vocabularies = {name: vocabulary for name, vocabulary in found.items() if vocabulary}
        for name in unfilled:
            if (loss := columns[name].loss) and loss.form == "of ids" and name not in {*self.fills, *vocabularies}:
                raise SpecError(
                    f"{name!r} is derived from the tokens to train, so a 0 on its padding could be trained as a token; "
                    f"add `fill: {{{name}: {NO_LABEL}}}`, or whatever value the loss ignores"
                )
        return replace(self, vocabularies=vocabularies, fills={**others, **self.fills})

    def value(self, column: str, kind: pa.DataType, artifacts: Mapping[str, Any]) -> Any:
        """Return what pads a column with items of a type, or None for that type's default."""
        if column in self.options.fill:
            return self.options.fill[column]
        fill = self.fills.get(column)
        # Text that a later step turns into ids cannot take the fill of those ids.
        if fill is not None and (isinstance(fill, str) or not is_text(kind)):
            return fill
        if column not in self.vocabularies or is_text(kind):
            return None
        vocabulary = artifacts[vocabulary_analysis(self.vocabularies[column])]
        if "pad" in vocabulary.special:
            return vocabulary.special["pad"]
        holds_labels = vocabulary.options.tokenizer is None
        if self.options.segment_ids is None:
            raise SpecError(
                f"the vocabulary {self.vocabularies[column]} has no pad token, so the padding of {column!r} would be a "
                f"real {'label' if holds_labels else 'token'}; add `fill: {{{column}: "
                f"{NO_LABEL if holds_labels else 'ID'}}}`, or `segment_ids: segment_ids` to tell padding apart"
            )
        return NO_LABEL if holds_labels else 0
