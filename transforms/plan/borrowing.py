"""With `fitted_from`, another version's artifacts take the place of the analyses that would make them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.fitted import FittedValues
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.stored import NOT_KEPT, StoredRecipe
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.step import Step
from recordmill.transforms.steps.vocabularies import analysis_name, vocabulary_settings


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
        self.warnings: list[str] = []
        for name in spec.vocabularies:
            theirs = self._lender.spec.vocabularies.get(name)
            own = analyses[analysis_name(name)]
            self._check(own, None if theirs is None else vocabulary_settings(theirs), ("vocabularies", name))
            self.analyses[own.name] = Borrowed(own, self._lender.artifact(own.name))
        waiting: dict[object, list[tuple[Step, Analysis]]] = defaultdict(list)
        for step, analysis in _lendable(self._lender.steps):
            waiting[_likeness(step)].append((step, analysis))
        for step, own in _lendable(steps):
            their_analysis = self._match(step, own, _making(steps, step), waiting[_likeness(step)])
            self._check(own, their_analysis.settings(), step.at)
            self._take(own, self._lender.artifact(their_analysis.name))

    def _match(self, step: Step, own: Analysis, making: list[str], like: list[tuple[Step, Analysis]]) -> Analysis:
        """Take the lender's analysis out of the `like` ones: the first whose column was made alike, or the only one."""
        folder, column = self._lender.folder, step.reads[0].text
        for index, (theirs, _) in enumerate(like):
            if _making(self._lender.steps, theirs) == making:
                return like.pop(index)[1]
        if not like:
            self._check(own, None, step.at)
        if len(like) > 1:
            raise SpecError(f"{folder} has several such steps, and made {column!r} otherwise for each of them", step.at)
        self.warnings.append(f"{step.stage.name} takes its values from {folder}, where other steps made {column!r}")
        return like.pop()[1]

    def without_observations(self, step: Step) -> Step:
        kept = tuple(each for each in step.observations if each.analysis not in self.analyses)
        return step if kept == step.observations else step.replaced(observations=kept)

    def _check(self, own: Analysis, theirs: Mapping[str, Any] | None, at: Location) -> None:
        folder, ours = self._lender.folder, own.settings() or {}
        if theirs is None:
            raise SpecError(f"{folder}, which `fitted_from` names, has nothing that was fitted like this", at)
        if differing := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
            there = ", ".join(f"`{key}` is {theirs.get(key, 'not set')}" for key in differing)
            raise SpecError(f"the settings differ from those in {folder}, which `fitted_from` names: there {there}", at)

    def _take(self, own: Analysis, artifact: Any) -> None:
        if artifact is NOT_KEPT:
            self.warnings.append(f"{self._lender.folder} did not keep {own.name}, so it is taken from the new data")
            return
        if isinstance(artifact, FittedValues):
            artifact = artifact.model_copy(update={"step": own.name})
        self.analyses[own.name] = Borrowed(own, artifact)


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


def _making(steps: Sequence[Step], step: Step) -> list[str]:
    """Describe how the column that a fitted step reads was made."""
    if step.fitted_column is None:
        return []
    makers = History(steps, ()).makers(Column(step.fitted_column, steps.index(step)))[0]
    return [maker.describe() for maker in makers]
