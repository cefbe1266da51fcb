"""A spec run through the stages' plain functions, without Beam. It takes milliseconds where a build takes a second."""

import json
from dataclasses import dataclass

from recordmill.pipeline.specs import explained, resolve_spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.plan.inputs import list_inputs
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.read.listing import plan_tasks
from recordmill.transforms.read.source import read_batches, reader_for
from recordmill.transforms.rows.batch import file_and_line
from recordmill.transforms.stats.collector import Collector, assemble
from recordmill.transforms.steps.run import run_steps
from recordmill.transforms.steps.step import Context
from recordmill.transforms.text.counting import TokenCounts, merge_counts, rank
from support.builds import parse_record


@dataclass
class Outcome:
    splits: dict
    rejects: list
    tally: dict
    vocabularies: dict
    statistics: dict

    @property
    def records(self):
        return self.splits["train"]

    def column(self, name):
        return [record.get(name) for record in self.records]

    def values(self, name):
        """A scalar feature's values, with strings decoded."""
        found = [values and values[0] for values in self.column(name)]
        return [value.decode() if isinstance(value, bytes) else value for value in found]

    def tokens(self, name):
        return self.vocabularies[name].tokens.to_pylist()

    @property
    def reasons(self):
        return [(reject["line"], reject["reason"]) for reject in self.rejects]


def batches_of(read_plan, files, counter):
    reader = reader_for(read_plan)
    tasks, ranges = plan_tasks(reader, files)
    for file in files:
        if surveys := [(part, reader.survey(part)) for part in ranges if part.file == file]:
            tasks += [[part] for part in reader.settle(surveys)]
    for task in sorted(tasks, key=lambda task: (task[0].file.index, task[0].start)):
        yield from read_batches(read_plan, task, counter)


def run_pass(plan, run, context):
    context.broadcast = {
        join.label: join.index(map(join.send_joined, batches_of(join.read_plan, plan.files_of(join), context.counter)))
        for join in run.joins
    }
    return list(run_steps(run.steps, batches_of(run.read_plan, plan.inputs.files, context.counter), context))


def convert(mill, spec):
    spec = resolve_spec(mill.spec(spec))
    with explained(spec):
        inputs = list_inputs(spec)
    with explained(spec, inputs.names):
        plan = make_plan(spec, inputs)
        counts, counter = TokenCounts(plan.recipes), RowCounter()
        if plan.counting.steps:
            run_pass(plan, plan.counting, Context(RowCounter(keep_rejects=False), counts=counts))
        tables = list(counts.drain(everything=True))
        vocabularies = plan.given | {
            name: rank([merge_counts([table for key, table in tables if key == name], rules)], rules)
            for name, rules in plan.recipes.items()
        }
        collector, placed = Collector(spec, plan.scattered), []
        for batch in run_pass(plan, plan.main, Context(counter, vocabularies)):
            for records in encode_batch(batch, spec, counter):
                collector.add(records)
                places = zip(records.rows.position, *records.rows.fan, strict=True)
                placed += [(place, records.split, framed) for place, framed in zip(places, records.framed, strict=True)]
    placed.sort(key=lambda entry: entry[0])
    splits = {
        name: [parse_record(framed.as_py()[12:-4]) for _, split, framed in placed if split == index]
        for index, name in enumerate(spec.split_names)
    }
    rows = sorted((row for table in counter.rejects for row in table.to_pylist()), key=lambda row: row["position"])
    rejects = [{"line": file_and_line(row["position"])[1], **json.loads(f"{{{row['detail']}}}")} for row in rows]
    statistics = assemble(spec, [(key, summary.describe()) for key, summary in collector.summaries.items()])
    return Outcome(splits, rejects, counter.tally, vocabularies, statistics.model_dump()["splits"])
