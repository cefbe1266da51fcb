"""A plan holds all that a build will do. It never changes, and nothing that follows from it needs a file read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from recordmill.schemas.errors import SpecError, located
from recordmill.schemas.manifest import FeatureInfo
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.plan.checks import rehearse, trace_columns, without_false_ids
from recordmill.transforms.plan.history import History
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.plan.passes import Artifact, Pass, schedule_passes
from recordmill.transforms.plan.reuse import Borrowing, with_lenders_floats
from recordmill.transforms.plan.sources import settle_source, with_branches
from recordmill.transforms.plan.split_checks import check_key, check_splits_come_first, refusing_fan_outs
from recordmill.transforms.plan.split_identity import SplitIdentity, sampling_steps, split_identity
from recordmill.transforms.plan.split_key import SplitKey, choose_split_key
from recordmill.transforms.plan.split_steps import with_split_names, with_split_steps
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.plan.union import settle_sources
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.widening import HEAD, Reach
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import Branch, Step
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.vocabularies import vocabulary_analyses


@dataclass(frozen=True)
class Plan:
    spec: Spec
    inputs: Inputs
    analyses: Mapping[str, Analysis]
    constants: tuple[Artifact, ...]
    """The artifacts that need no pass, such as given vocabularies."""
    passes: tuple[Pass, ...]
    features: dict[str, FeatureInfo]
    split_identity: SplitIdentity

    @property
    def last_pass(self) -> Pass:
        return self.passes[-1]

    @property
    def extras(self) -> dict[str, str]:
        return _needed_extras(self.spec, [*self.last_pass.source.member_steps, *self.last_pass.steps], self.analyses)

    def following(self, destination: Destination) -> "Plan":
        """Return the plan with what it takes over from a dataset's earlier versions."""
        analyses = {name: analysis.continuing(destination.dataset) for name, analysis in self.analyses.items()}
        return replace(self, analyses=analyses)


def make_plan(
    spec: Spec, inputs: Inputs, limit: int | None = None, read_plan: ReadPlan | None = None, reach: Reach = HEAD
) -> Plan:
    """Check a spec against the heads of its inputs, and plan it. A `read_plan` stands in for a source without files.

    `reach` says how much more of the inputs is read for their types.
    """
    steps = []
    for step in make_steps(spec):
        with located(*step.at):
            steps.append(step.prepared())
    own_analyses = [analysis for step in steps for analysis in step.analyses]
    analyses = {analysis.name: analysis for analysis in (*vocabulary_analyses(spec), *own_analyses)}
    for extra, purpose in _needed_extras(spec, steps, analyses).items():
        require_extra(extra, purpose)
    lender = StoredRecipe(inputs.lender.folder) if inputs.lender else None
    if spec.sources:
        source = settle_sources(spec, steps, inputs.files, limit, reach, lender)
    else:
        source = Branch(read_plan) if read_plan else settle_source(spec, steps, inputs.files, limit, reach)
        if lender and not read_plan and (typed := with_lenders_floats(spec, source.read_plan, lender)):
            source = settle_source(typed, steps, inputs.files, limit, reach)
    steps = with_branches(spec, steps, inputs, reach)

    history, key = History(steps, source.read_plan.seen), SplitKey()
    if spec.divides_rows:
        key = choose_split_key(spec, history, source, analyses)
        if len(spec.split_names) > 1:
            check_key(spec, key, history, analyses)
            steps = list(refusing_fan_outs(spec, key, steps))
        source, steps = with_split_steps(spec, source, steps, key)
        analyses |= {analysis.name: analysis for step in steps for analysis in step.analyses}

    if lender:
        # The splits were chosen as if the values were fitted here, so that borrowing them moves no row.
        borrowing = Borrowing(spec, steps, analyses, lender)
        analyses, steps = analyses | borrowing.analyses, list(map(borrowing.without_observations, steps))
    steps = with_split_names(spec, steps, source.read_plan)
    check_splits_come_first(spec, steps, analyses)
    source, steps, features = trace_columns(spec, steps, source)
    features = without_false_ids(spec, features, rehearse(spec, steps, source.read_plan, analyses))
    sampling = sampling_steps(spec, history.steps, source.read_plan.seen)
    schedule = schedule_passes(spec, source, steps, analyses, sampling)
    _check_provisional_ids(schedule.passes, analyses)
    identity = split_identity(spec, key, history, source, sampling)
    return Plan(spec, inputs, analyses, schedule.constants, schedule.passes, features, identity)


def _needed_extras(spec: Spec, steps: Sequence[Step], analyses: Mapping[str, Analysis]) -> dict[str, str]:
    """Return the optional dependencies that the workers need, each with what needs it."""
    extras = {extra: step.stage.name for step in steps for extra in step.extras}
    if container_extra := container_of(spec.output).extra:
        extras[container_extra] = f"output.format: {spec.output.format}"
    return extras | {extra: name for name, analysis in analyses.items() for extra in analysis.extras()}


def _check_provisional_ids(passes: Sequence[Pass], analyses: Mapping[str, Analysis]) -> None:
    """Refuse to give a function other ids while tokens are counted than it gets when the records are made."""
    for each in passes:
        provisional = {use.analysis for use in each.uses if use.draft_until is not None}
        used: list[str] = []
        for step in each.steps:
            if step.opaque and used:
                raise SpecError(
                    f"{used[0]} is used before this step but cannot be counted without it, so the function would "
                    "get provisional ids; use another vocabulary after this step, or move this step first",
                    step.at,
                )
            used += [name for name in step.artifacts if name in provisional and analyses[name].gives_ids]
