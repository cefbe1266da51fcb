"""What each packed column is padded with is settled here, with warnings where that could be taken for data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.errors import excerpt
from recordmill.schemas.sequence_steps import Pack
from recordmill.schemas.spec import Spec
from recordmill.transforms.steps.lineage import Lineage
from recordmill.transforms.steps.vocabularies import analysis_name


@dataclass(frozen=True)
class Padding:
    options: Pack
    vocabularies: Mapping[str, str]
    """The vocabulary of each column that holds ids and has no `fill`."""
    ignored: Mapping[str, Any]
    """For some columns, the value that the spec elsewhere gives to what a model must ignore."""

    @classmethod
    def of(cls, options: Pack, spec: Spec) -> "Padding":
        """Start from the vocabularies and fills that the spec names."""
        features = {spec.column_of(name): feature for name, feature in spec.all_features.items()}
        ignored = {column: feature.fill for column, feature in features.items() if feature.fill is not None}
        return cls(options, {column: each.vocabulary for column, each in features.items() if each.vocabulary}, ignored)

    def knowing(self, columns: Mapping[str, Lineage]) -> "Padding":
        """Return the padding of columns that have these lineages."""
        unfilled = [name for name in columns if self.options.pads and name not in self.options.fill]
        found = {name: columns[name].vocabulary or self.vocabularies.get(name) for name in unfilled}
        ignored = {name: lineage.fill for name, lineage in columns.items() if lineage.fill is not None}
        vocabularies = {name: vocabulary for name, vocabulary in found.items() if vocabulary}
        return Padding(self.options, vocabularies, {**ignored, **self.ignored})

    @property
    def artifacts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(analysis_name, self.vocabularies.values())))

    def value(self, column: str, artifacts: Mapping[str, Any]) -> Any:
        """Return a column's `fill` or its pad id, or None if it has neither."""
        if column in self.vocabularies:
            return artifacts[analysis_name(self.vocabularies[column])].special.get("pad")
        return self.options.fill.get(column)

    def warnings(self, step: str, artifacts: Mapping[str, Any]) -> Iterator[str]:
        for column in self.options.columns:
            value = self.value(column, artifacts) or 0
            if column not in self.options.fill and (self.ignored.get(column, value) or 0) != value:
                yield (
                    f"{step} pads {column} with {value}, though {excerpt(self.ignored[column])} marks what to ignore "
                    "there; give this step a `fill` for it"
                )
        for column, name in self.vocabularies.items():
            vocabulary = artifacts[analysis_name(name)]
            if "pad" not in vocabulary.special and len(vocabulary) and self.options.segment_ids is None:
                yield (
                    f"{step} pads {column} with 0, which is the token {excerpt(vocabulary.tokens[0].as_py())}, since "
                    f"the vocabulary {name} has no pad token; set `fill`, or add `segment_ids` to tell padding apart"
                )
