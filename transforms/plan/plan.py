"""The plan of a build."""

from dataclasses import dataclass

from recordmill.schemas.errors import located
from recordmill.schemas.manifest import FeatureInfo
from recordmill.schemas.spec import Spec
from recordmill.schemas.vocabularies import Pretrained
from recordmill.transforms.encode import records
from recordmill.transforms.plan.checks import rehearse, trace_columns
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.plan.passes import counting_steps, prune, with_splits
from recordmill.transforms.plan.sources import feature_wants, settle_join, settle_source
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import stage_of
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.steps.join import Join
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.step import Step
from recordmill.transforms.text.counting import CountingRules, rank
from recordmill.transforms.text.files import given_vocabulary
from recordmill.transforms.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Pass:
    """One reading of the source, and the steps that follow it."""

    read_plan: ReadPlan
    steps: list[Step]

    @property
    def joins(self) -> list[Join]:
        return [step for step in self.steps if isinstance(step, Join)]


@dataclass(frozen=True)
class Plan:
    spec: Spec
    inputs: Inputs
    limit: int | None
    main: Pass
    counting: Pass
    """The pass that counts tokens. Without steps, there is none."""
    recipes: dict[str, CountingRules]
    given: dict[str, Vocabulary]
    features: dict[str, FeatureInfo]

    @property
    def stages(self) -> list[str]:
        """The names under which rows are counted, in order."""
        names = [stage_of(self.main.read_plan)]
        for step in self.main.steps:
            names += [stage_of(step.read_plan), step.label] if isinstance(step, Join) else [step.label]
        return [*names, records.STAGE]

    @property
    def exchanged(self) -> bool:
        """Whether a step takes the rows out of source order."""
        return any(step.exchanges for step in self.main.steps)

    @property
    def scattered(self) -> bool:
        """Whether an exchange may part the rows that come from one source row."""
        steps = self.main.steps
        return any(step.fans_out and any(later.exchanges for later in steps[at + 1 :]) for at, step in enumerate(steps))

    def files_of(self, join: Join) -> list[InputFile]:
        return self.inputs.joined[int(join.at[1])]


def make_plan(spec: Spec, inputs: Inputs, limit: int | None = None, read_plan: ReadPlan | None = None) -> Plan:
    """Check a spec against the heads of its inputs. A `reading` stands in for a source that has no files."""
    steps = make_steps(spec)
    for extra, purpose in needed_extras(spec, steps).items():
        require_extra(extra, purpose)
    read_plan = read_plan or settle_source(spec, steps, inputs.files)
    for index, step in enumerate(steps):
        if isinstance(step, Join):
            files = inputs.joined[int(step.at[1])]
            step.read_plan = settle_join(spec, step, steps[index + 1 :], files)
            step.choose_method(files)
    steps = with_splits(spec, steps, read_plan)
    features = trace_columns(spec, steps, read_plan)
    recipes, given = {}, {}
    for name, options in spec.vocabularies.items():
        with located("vocabularies", name):
            if options.counted:
                recipes[name] = CountingRules.of(spec, name)
            else:
                given[name] = given_vocabulary(options, spec.origin.folder)
    rehearse(spec, steps, read_plan, given | {name: rank([], rules) for name, rules in recipes.items()})
    strict = spec.checks.max_rejected == 0
    counting, counted = prune(counting_steps(spec, steps), read_plan, [], checks=not strict)
    steps, read_plan = prune(steps, read_plan, feature_wants(spec), checks=True)
    return Plan(spec, inputs, limit, Pass(read_plan, steps), Pass(counted, counting), recipes, given, features)


def needed_extras(spec: Spec, steps: list[Step]) -> dict[str, str]:
    """The optional dependencies that the workers need, each with what needs it."""
    extras = {extra: step.label for step in steps for extra in step.extras()}
    for name, options in spec.vocabularies.items():
        if isinstance(options.tokenizer, Pretrained):
            extras["huggingface" if options.tokenizer.huggingface else "sentencepiece"] = f"the vocabulary {name}"
        elif options.tokenizer == "jieba":
            extras["jieba"] = f"the vocabulary {name}"
    return extras
