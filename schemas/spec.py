"""The whole spec, and the checks that span its sections."""

import math
from dataclasses import dataclass, field
from typing import Self

from pydantic import Field, PrivateAttr, model_validator

from recordmill.schemas.base import Misplaced, Model, Name
from recordmill.schemas.errors import Location, unknown
from recordmill.schemas.features import Feature, Features
from recordmill.schemas.id_steps import ToIds
from recordmill.schemas.incremental import check_incremental
from recordmill.schemas.named_sources import NamedSource
from recordmill.schemas.output import Checks, Limits, Output
from recordmill.schemas.sources import Source
from recordmill.schemas.splits import Splits
from recordmill.schemas.steps import StepSpec
from recordmill.schemas.vocabularies import Role, VocabularyOptions


@dataclass(frozen=True)
class Origin:
    """Where a spec came from, for relative paths and for messages."""

    file: str | None = None
    folder: str = "."
    input_folder: str | None = None
    """The folder for `source.path`, where `--input` replaced it."""
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    def describe(self, at: Location, message: str) -> str:
        """Put the file, line and key of `at` before a message."""
        keys = tuple(str(key) for key in at)
        line = next((self.lines[keys[:end]] for end in range(len(keys), -1, -1) if keys[:end] in self.lines), None)
        place = f"{self.file}, line {line}" if self.file and line else self.file or "spec"
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in at).removeprefix(".")
        return ": ".join(part for part in (place, path, message) if part)


class Spec(Model):
    """A recordmill spec: how raw files become a TFRecord dataset."""

    name: Name
    seed: int = Field(0, ge=-(2**63), lt=2**63)
    source: Source | None = None
    sources: dict[Name, NamedSource] | None = Field(None, min_length=1)
    """In place of `source`: several, each with its own steps. The column `_source` holds the name."""
    fitted_from: str | None = Field(None, min_length=1)
    """A dataset or version whose vocabularies and fitted values are copied, or `current` for this dataset's own."""
    vocabularies: dict[Name, VocabularyOptions] = Field(default_factory=dict)
    steps: list[StepSpec] = Field(default_factory=list)
    features: Features = Field(default_factory=dict)
    """An Example's features, or a SequenceExample's context."""
    feature_lists: Features | None = None
    """If present, the records are SequenceExamples."""
    splits: Splits | None = None
    output: Output = Field(default_factory=Output)
    checks: Checks = Field(default_factory=Checks)
    limits: Limits = Field(default_factory=Limits)

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.source is None and self.sources is None:
            raise ValueError("`source` is required")
        if self.source is not None and self.sources is not None:
            raise Misplaced("this takes the place of `source`, and of a table in memory; give only one", "sources")
        if not self.features and not self.feature_lists:
            raise ValueError("give at least one entry under `features` or `feature_lists`")
        for name, feature in self.all_features.items():
            if abs(math.prod(feature.shape)) > self.limits.max_record_size:
                raise Misplaced("so many values would pass limits.max_record_size", *self.place_of(name), "shape")
        for name in self.feature_lists or {}:
            if name in self.features:
                raise Misplaced(f"{name!r} is also a feature; the two need different names", "feature_lists", name)
        if self.divides_rows and self.splits_by_path:
            path = "`source.path`" if self.source else "a `path` under `sources`"
            raise Misplaced(f"{path} already names the splits", "splits")
        for split in self._listed_fitting_splits:
            if split not in self.split_names:
                raise Misplaced(unknown("split", split, self.split_names), "splits", "fit_on")
        for split in self.output.shards if isinstance(self.output.shards, dict) else ():
            if split not in self.split_names:
                raise Misplaced(unknown("split", split, self.split_names), "output", "shards", split)
        for check in ("max_drift", "max_skew", "max_new_drift"):
            limits = getattr(self.checks, check)
            for name in limits if isinstance(limits, dict) else ():
                if name not in self.all_features:
                    raise Misplaced(unknown("feature", name, self.all_features), "checks", check, name)
        self._check_vocabulary_names()
        self._check_sampling()
        check_incremental(self.steps, self.splits, self.output, self.checks)
        return self

    def _check_sampling(self) -> None:
        for index, step in enumerate(self.steps):
            for split in getattr(step.options, "splits", ()):
                if split not in self.split_names:
                    raise Misplaced(unknown("split", split, self.split_names), "steps", index, step.kind, "splits")
            if step.window and not step.window.by and self.splits and self.splits.fractions:
                raise Misplaced(
                    "without `by` all the rows are one series, which `splits.fractions` would cut at random; divide it "
                    "by time with `splits.column`",
                    *("steps", index, "window"),
                )

    def _check_vocabulary_names(self) -> None:
        uses: list[tuple[str | None, Location]] = [
            (step.options.vocabulary, ("steps", index, step.kind))
            for index, step in enumerate(self.steps)
            if isinstance(step.options, ToIds) or step.mask
        ]
        uses += [(feature.vocabulary, self.place_of(name)) for name, feature in self.all_features.items()]
        for name, at in uses:
            if name is not None and name not in self.vocabularies:
                raise Misplaced(unknown("vocabulary", name, self.vocabularies), *at, "vocabulary")

    @property
    def divides_rows(self) -> bool:
        """Whether `splits` decides each row's split, by fractions or by a column."""
        return self.splits is not None and self.splits.divides_rows

    @property
    def _listed_fitting_splits(self) -> list[str]:
        return self.splits.fit_on if self.splits and isinstance(self.splits.fit_on, list) else []

    @property
    def training_split(self) -> int:
        """The index of `train`, or else of the first split in `fit_on`, or else 0. The other splits are held out."""
        names = self.split_names
        return names.index("train" if "train" in names else (self._listed_fitting_splits or names)[0])

    @property
    def fitting_splits(self) -> tuple[int, ...] | None:
        """The indices of the splits that fits and vocabularies see, or None if they see every row."""
        names = self.split_names
        chosen = {names.index(name) for name in self._listed_fitting_splits} or {self.training_split}
        if len(chosen) == len(names) or (self.splits and self.splits.fit_on == "all"):
            return None
        return tuple(sorted(chosen))

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def all_features(self) -> dict[str, Feature]:
        return {**self.features, **(self.feature_lists or {})}

    @property
    def all_sources(self) -> list[Source]:
        """The one `source`, or the `sources` in their order."""
        if self.sources:
            return list(self.sources.values())
        return [self.source] if self.source else []

    @property
    def main_source(self) -> Source:
        """The `source`, for callers that cannot have a spec with `sources`."""
        assert self.source is not None
        return self.source

    @property
    def decimal(self) -> str:
        """The decimal mark of the text that steps and features read as numbers."""
        if self.source:
            return self.source.decimal
        return "," if all(source.decimal == "," for source in self.all_sources) else "."

    @property
    def splits_by_path(self) -> bool:
        return any(isinstance(source.path, dict) for source in self.all_sources)

    def with_only(self, name: str) -> Self:
        """The spec with one of its `sources` as its `source`, which is how that one's own steps see it."""
        return self.model_copy(update={"source": (self.sources or {})[name]})

    @property
    def split_names(self) -> list[str]:
        if self.splits_by_path:
            paths = (source.path if isinstance(source.path, dict) else ["train"] for source in self.all_sources)
            return list(dict.fromkeys(name for names in paths for name in names))
        return list((self.splits and (self.splits.fractions or self.splits.names)) or ["train"])

    def place_of(self, feature: str) -> Location:
        return ("features" if feature in self.features else "feature_lists", feature)

    def column_of(self, feature: str) -> str:
        return (self.features.get(feature) or (self.feature_lists or {})[feature]).from_ or feature

    def reserved_tokens(self, name: str) -> list[str]:
        """The first tokens of a counted vocabulary."""
        options = self.vocabularies[name]
        if options.reserved is not None:
            return options.reserved
        uses = [s.options for s in self.steps if isinstance(s.options, ToIds) and s.options.vocabulary == name]
        text = options.tokenizer is not None
        used: dict[Role, bool] = {
            "pad": text or any(use.pad for use in uses),
            "unknown": (text and not options.buckets) or options.unknown in ("token", "characters"),
            "start": any(use.start for use in uses),
            "end": any(use.end for use in uses),
            "number": options.digits == "token",
            "mask": any(step.kind == "mask" and step.options.vocabulary == name for step in self.steps),
        }
        return list(dict.fromkeys(options.spelling(role) for role in used if used[role]))
