"""Running a spec on the in-process engine, which takes milliseconds where a Beam build takes a second."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas.errors import TypesChanged
from recordmill.schemas.spec import Spec
from recordmill.transforms.engine.memory import parse_rejects, run_in_memory
from recordmill.transforms.output.rejects import add_reject_key
from recordmill.transforms.plan.inputs import list_inputs
from recordmill.transforms.plan.passes import Artifact
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.plan.spec_loading import locate_errors
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.sources.widening import EVERYTHING, HEAD
from recordmill.transforms.stats.collector import StatisticsCollector, build_statistics
from recordmill.transforms.steps.base.analysis import vocabulary_analysis
from support.builds import parse_record


@dataclass
class Outcome:
    """The results of `convert`."""

    splits: dict
    rejects: list
    stages: dict
    """Each stage's counts as the manifest stores them, by the stage's name."""
    vocabularies: dict
    statistics: dict
    warnings: list
    plan: object

    @property
    def records(self):
        return self.splits["train"]

    def column(self, name):
        return [record.get(name) for record in self.records]

    def values(self, name):
        """Return a scalar feature's values, with strings decoded."""
        found = [values and values[0] for values in self.column(name)]
        return [value.decode() if isinstance(value, bytes) else value for value in found]

    def tokens(self, name):
        return self.vocabularies[name].tokens.to_pylist()

    def split_of(self, name):
        """Map each value of a scalar feature to the split that it is in."""
        return {record[name][0]: split for split, records in self.splits.items() for record in records}

    @property
    def reasons(self):
        return [(reject["line"], reject["reason"]) for reject in self.rejects]


def plan_of(mill, spec, reach=HEAD):
    """Plan a spec, which may be a dict, YAML text, a path or a `Spec`."""
    spec = resolve_spec(spec if isinstance(spec, Path | Spec) else mill.spec(spec))
    with locate_errors(spec):
        inputs = list_inputs(spec)
    with locate_errors(spec, inputs.names):
        return make_plan(spec, inputs, reach=reach)


def convert(mill, spec):
    """Run a spec in memory. Like a build, start again if later rows need wider types than the first ones."""
    plan = plan_of(mill, spec)
    with locate_errors(plan.spec, plan.inputs.names), suppress(TypesChanged):
        return _run(plan)
    plan = plan_of(mill, spec, EVERYTHING)
    with locate_errors(plan.spec, plan.inputs.names):
        return _run(plan)


def batch_sizes(plan):
    """Return the number of records in each batch that the plan encodes."""
    sizes = []
    run_in_memory(plan, lambda records: sizes.append(len(records.rows)))
    return sizes


def first_rejects(counter, names, count):
    """Return a counter's first rejects in source order, as a reject file holds them."""
    return parse_rejects(Bucket.of(map(add_reject_key, counter.rejects.tables)), names, count)


def _run(plan):
    spec, repeats = plan.spec, plan.last_pass.repeats
    collector, placed = StatisticsCollector(spec, repeats), []

    def take(records):
        collector.add(records)
        placed.extend(
            (records.rows.full_position(row), records.split, framed) for row, framed in enumerate(records.framed)
        )

    run = run_in_memory(plan, take)
    run.check_counts()
    placed.sort(key=lambda entry: entry[0])
    counts = run.counts
    described = [(key, summary.describe()) for key, summary in collector.summaries.items()]
    listed = set(plan.last_pass.listed_stages)
    return Outcome(
        splits={
            name: [parse_record(framed.as_py()[12:-4]) for _, split, framed in placed if split == index]
            for index, name in enumerate(spec.split_names)
        },
        rejects=run.rejects,
        stages={stage.name: counts.of(stage) for stage in plan.last_pass.stages if stage in listed},
        vocabularies={name: run.artifacts[Artifact(vocabulary_analysis(name))] for name in spec.vocabularies},
        statistics=build_statistics(spec, repeats, described, thinned=counts.thinned_hidden).model_dump()["splits"],
        warnings=sorted(counts.warnings),
        plan=plan,
    )
