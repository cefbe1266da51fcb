"""`preview`: a spec run on the head of its input, in this process and without Beam."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordmill.pipeline.rejects import first_rejects
from recordmill.pipeline.specs import explained
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.plan.inputs import list_inputs
from recordmill.transforms.plan.plan import Pass, Plan, make_plan
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches, stage_of
from recordmill.transforms.rows.batch import Batch, file_and_line
from recordmill.transforms.steps.run import run_steps
from recordmill.transforms.steps.step import Context
from recordmill.transforms.text.counting import TokenCounts, merge_counts, rank
from recordmill.transforms.text.vocabulary import Vocabulary
from recordmill.transforms.tfrecord.display import Record, parse_record

SAMPLE_ROWS, SAMPLE_BYTES = 200_000, 16 << 20
JOINED_BYTES = 128 << 20
SLOW_ROWS = {"load": 64, "python": 4096}
"""The most rows for the steps that may be slow for each row."""


@dataclass(frozen=True)
class Shown:
    split: str
    file: str
    line: int
    record: Record


@dataclass
class Preview:
    plan: Plan
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    records: list[Shown] = field(default_factory=list)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    """The first, as in a reject file."""
    read: int = 0
    made: int = 0
    filtered: int = 0
    rejected: int = 0
    whole: bool = True
    """Whether every row of the input went through every step."""
    notes: list[str] = field(default_factory=list)
    """How a build may differ."""


def preview(spec: Spec, count: int, limit: int | None = None) -> Preview:
    """The first `count` records and rejects. A `limit` on the source rows replaces the bounds of the sample."""
    with explained(spec):
        inputs = list_inputs(spec)
    with explained(spec, inputs.names):
        found = Preview(make_plan(spec, inputs))
        _count_tokens(found, _Run(found.plan, count, limit, RowCounter(keep_rejects=False)))
        _make_records(found, _Run(found.plan, count, limit, RowCounter()))
    if spec.output.shuffle:
        found.notes.append("these records are in source order; the build shuffles them")
    return found


@dataclass
class _Run:
    """One pass over a sample, which remembers where it was cut."""

    plan: Plan
    count: int
    limit: int | None
    counter: RowCounter
    cut: set[str] = field(default_factory=set)
    """The stages that did not see all their rows."""

    def batches(self, work: Pass, context: Context) -> Iterable[Batch]:
        batches: Iterable[Batch] = self._source(work.read_plan)
        indices = context.broadcast = {}
        for join in work.joins:
            joined = self._read(join.read_plan, self.plan.files_of(join), None, JOINED_BYTES)
            join.broadcast, indices[join.label] = True, join.index(map(join.send_joined, joined))
        for step in work.steps:
            if not self.limit and (most := SLOW_ROWS.get(step.label.partition(" ")[2])):
                batches = self._first(batches, step.label, max(most, self.count))
            batches = run_steps([step], batches, context)
        return batches

    def _source(self, read_plan: ReadPlan) -> Iterator[Batch]:
        """Where the path names the splits, each has its share of the sample."""
        files = self.plan.inputs.files
        if self.limit:
            yield from self._read(read_plan, files, self.limit, None)
            return
        splits = sorted({file.split for file in files})
        for split in splits:
            rows, size = max(SAMPLE_ROWS // len(splits), self.count), SAMPLE_BYTES // len(splits)
            yield from self._read(read_plan, [file for file in files if file.split == split], rows, size)

    def _read(
        self, read_plan: ReadPlan, files: Sequence[InputFile], rows: int | None, size: int | None
    ) -> Iterator[Batch]:
        stage, taken = stage_of(read_plan), 0
        before = self.counter.tally[stage, "in"]
        for batch in read_batches(read_plan, [Part(file) for file in files], self.counter, rows):
            yield batch
            read = self.counter.tally[stage, "in"] - before
            taken += max(batch.nbytes, 0 if batch.originals is None else batch.originals.nbytes)
            if read == rows or (size and taken >= size and read >= self.count):
                self.cut.add(stage)
                return

    def _first(self, batches: Iterable[Batch], stage: str, rows: int) -> Iterator[Batch]:
        for batch in batches:
            yield batch.take(slice(0, rows))
            if (rows := rows - len(batch)) < 0:
                self.cut.add(stage)
                return


def _count_tokens(found: Preview, run: _Run) -> None:
    plan, counts = found.plan, TokenCounts(found.plan.recipes)
    if plan.counting.steps:
        for _ in run.batches(plan.counting, Context(run.counter, plan.given, counts=counts)):
            pass
    tables = dict(counts.drain(everything=True))
    found.vocabularies = plan.given | {
        name: rank([merge_counts([tables[name]], rules)] if name in tables else [], rules)
        for name, rules in plan.recipes.items()
    }
    if run.cut:
        found.notes.append(f"the ids of {', '.join(plan.recipes)} come from a sample and may differ from the build's")
    if stable := [name for name, rules in plan.recipes.items() if rules.options.stable]:
        found.notes.append(f"the build keeps the published ids of {', '.join(stable)}, which may differ from these")


def _make_records(found: Preview, run: _Run) -> None:
    plan, counter, spec = found.plan, run.counter, found.plan.spec
    firsts: list[tuple[tuple[int, ...], int, bytes]] = []
    for batch in run.batches(plan.main, Context(counter, found.vocabularies)):
        for records in encode_batch(batch, spec, counter):
            keys = (records.rows.position, *records.rows.fan)
            for at in np.lexsort(keys[::-1])[: run.count].tolist():
                firsts.append((tuple(int(key[at]) for key in keys), records.split, records.framed[at].as_py()[12:-4]))
            firsts = sorted(firsts)[: run.count]
            found.made += len(records.rows)
        if found.made > max(10 * SAMPLE_ROWS, run.count) and not run.limit:
            run.cut.add("encode")
            break
    names = plan.inputs.names
    for (position, *_), split, payload in firsts:
        file, line = file_and_line(position)
        found.records.append(Shown(spec.split_names[split], names[file], line, parse_record(payload, plan.features)))
    found.rejects = first_rejects(counter, names, run.count)
    found.read, found.whole = counter.tally[stage_of(plan.main.read_plan), "in"], not run.cut
    found.filtered, found.rejected = (
        sum(counter.tally[s, what] for s in plan.stages) for what in ("filtered", "rejected")
    )
    found.notes += _caveats(run)


def _caveats(run: _Run) -> Iterator[str]:
    tally = run.counter.tally
    for step in run.plan.main.steps:
        if step.label in run.cut:
            yield f"{step.label} ran on its first {tally[step.label, 'in']:,} rows only"
        elif step.exchanges and run.cut:
            yield f"{step.label} saw only the sample; in the build, later rows take part too"
    for join in run.plan.main.joins:
        if (stage := stage_of(join.read_plan)) in run.cut:
            yield f"{join.label} saw only the first {tally[stage, 'in']:,} rows of its source"
        elif 0 < tally[join.label, "in"] == tally[join.label, "unmatched"]:
            yield f"{join.label}: no row has a match; check that both sides spell the key alike"
