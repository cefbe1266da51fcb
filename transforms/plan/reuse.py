"""With `fitted_from`, another version's artifacts take the place of the analyses that would make them."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from recordmill.schemas.base import Model
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.fitted import FittedValues
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.lending import CURRENT, REFIT, reading_lender
from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.stored import NOT_KEPT, StoredRecipe
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import Step
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.vocabularies import analysis_name, vocabulary_settings
from recordmill.transforms.storage import storage

_NOT_IN_VALUES = {"root", "confine"}
"""The options of steps that only say where files may lie."""
_Making = dict[str | None, list[object]]
"""The steps that compute a column: the spec's own under None, and with those of each of its `sources` by name."""


class Borrowed(Analysis):
    """Has its artifact from the start, and saves and loads it as the analysis that it stands for would."""

    def __init__(self, own: Analysis, artifact: Any) -> None:
        super().__init__(own.name)
        self._own, self._artifact = own, artifact

    def finish(self, parts: Iterable[pa.Table]) -> Any:
        return self._artifact

    def save(self, artifact: Any, folder: str) -> Any:
        return self._own.save(artifact, folder)

    def loader(self) -> Callable[[str], Any]:
        return self._own.loader()

    def extras(self) -> list[str]:
        return self._own.extras()


class Borrowing:
    """Matches a spec's analyses with those of the lender. A step's match is the like step with the same columns."""

    def __init__(
        self, spec: Spec, steps: Sequence[Step], analyses: Mapping[str, Analysis], lender: StoredRecipe
    ) -> None:
        self._lender = lender
        self.analyses: dict[str, Analysis] = {}
        for name, options in spec.vocabularies.items():
            if options.stable and spec.fitted_from == CURRENT:
                continue  # It extends the published one.
            theirs = self._lender.spec.vocabularies.get(name)
            own = analyses[analysis_name(name)]
            self._check(own, None if theirs is None else vocabulary_settings(theirs), ("vocabularies", name))
            lent = self._artifact(own, own.name, ("vocabularies", name))
            reading = lent.options.model_copy(update={"special_in_text": options.special_in_text})
            self.analyses[own.name] = Borrowed(own, lent if reading == lent.options else replace(lent, options=reading))
        waiting: dict[object, list[tuple[Step, Analysis]]] = defaultdict(list)
        for step, analysis in _lendable(self._lender.steps):
            waiting[_likeness(step)].append((step, analysis))
        for step, own in _lendable(steps):
            their_analysis = self._match(step, own, _making(spec, steps, step), waiting[_likeness(step)])
            self._check(own, their_analysis.settings(), step.at)
            self.analyses[own.name] = Borrowed(own, self._artifact(own, their_analysis.name, step.at))

    def _match(self, step: Step, own: Analysis, making: _Making, like: list[tuple[Step, Analysis]]) -> Analysis:
        """Take the lender's analysis out of the `like` ones: the first whose column was computed alike."""
        lender = self._lender
        for index, (theirs, _) in enumerate(like):
            their_making = _making(lender.spec, lender.steps, theirs, lender)
            if all(making[source] == their_making[source] for source in making.keys() & their_making.keys()):
                return like.pop(index)[1]
        if not like:
            self._check(own, None, step.at)
        raise SpecError(
            f"{step.reads[0].text!r} is computed differently than in {lender.folder}, so the values that `fitted_from` "
            f"takes from there do not fit it; use the steps of its spec.yaml, or {REFIT}",
            step.at,
        )

    def without_observations(self, step: Step) -> Step:
        kept = tuple(each for each in step.observations if each.analysis not in self.analyses)
        return step if kept == step.observations else step.replaced(observations=kept)

    def _check(self, own: Analysis, theirs: Mapping[str, Any] | None, at: Location) -> None:
        folder, ours = self._lender.folder, own.settings() or {}
        if theirs is None:
            raise SpecError(f"{folder}, which `fitted_from` names, has nothing that was fitted like this; {REFIT}", at)
        if differing := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
            there = ", ".join(f"`{key}` is {theirs.get(key, 'not set')}" for key in differing)
            message = f"the settings differ from those in {folder}, which `fitted_from` names: there {there}"
            raise SpecError(f"{message}; use those, or {REFIT}", at)

    def _artifact(self, own: Analysis, their_name: str, at: Location) -> Any:
        with reading_lender(self._lender.folder):
            artifact = self._lender.artifact(their_name)
        if artifact is NOT_KEPT:
            raise SpecError(f"{self._lender.folder} did not keep {own.name}; {REFIT}", at)
        if isinstance(artifact, FittedValues):
            return artifact.model_copy(update={"step": own.name})
        return artifact


def with_lenders_floats(spec: Spec, read_plan: ReadPlan, lender: StoredRecipe) -> Spec | None:
    """Return the spec with float64 declared for whole numbers that were floats in the lender, if there are any."""
    floats = {
        name: "float64"
        for name in read_plan.required - read_plan.types.keys()
        if (ours := read_plan.seen[name]) is not None and name in lender.types
        if pa.types.is_integer(leaf_type(ours)) and leaf_type(lender.types[name]) == pa.float64()
    }
    source = read_plan.options.model_copy(update={"types": read_plan.options.types | floats})
    return spec.model_copy(update={"source": source}) if floats else None


def _lendable(steps: Sequence[Step]) -> Iterator[tuple[Step, Analysis]]:
    return ((step, analysis) for step in steps for analysis in step.analyses if analysis.settings() is not None)


def _likeness(step: Step) -> object:
    return step.at[2], tuple(use.text for use in step.reads), step.writes


def _making(spec: Spec, steps: Sequence[Step], step: Step, stored: StoredRecipe | None = None) -> _Making:
    """Describe how the column that a fitted step reads is computed. `stored` is the version that the steps are of."""
    if step.fitted_column is None:
        return {}
    making: _Making = {}
    before, column = steps[: steps.index(step)], step.fitted_column
    for source in (None, *(spec.sources or ())):
        chain = [*(make_steps(spec.with_only(source), source) if source else ()), *before]
        makers = History(chain, ()).makers(Column(column, len(chain)))[0]
        making[source] = [_described(each, spec, stored) for each in chain if each in makers or each.opaque]
    return making


def _described(step: Step, spec: Spec, stored: StoredRecipe | None) -> object:
    """Describe what a step computes. A `python` step may change any column, and counts by its code's syntax tree."""
    if isinstance(step.options, Model):
        return step.at[-1], step.options.model_dump_json(exclude_defaults=True, exclude=_NOT_IN_VALUES)
    if not step.opaque:
        return step.describe()
    file, _, function = step.options.rpartition(":")
    path = stored.code_path(step) if stored else storage.resolve(spec.origin.folder, file)
    try:
        return function, ast.dump(ast.parse((path and storage.read_if_present(path)) or b""))
    except (SyntaxError, ValueError):
        return function, None
