"""This Beam transform runs one pass, from the read tasks to the batches that leave its last step."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.stages import READ, Stage, transfer
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.exchange.runs import concat, key_sum
from recordmill.transforms.exchange.spool import Spool, write_table
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.elements import Bulk, Spread
from recordmill.transforms.graph.exchange import Exchange, LineUp
from recordmill.transforms.graph.reading import ReadTask
from recordmill.transforms.graph.steps import PARTIALS, RunSegment, SavedFiles
from recordmill.transforms.plan.passes import Pass
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.running import segments_of
from recordmill.transforms.steps.step import Branch, Step
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class PassResult:
    batches: beam.PCollection
    partials: tuple[beam.PCollection, ...]
    """The partial results of the pass's analyses."""


@dataclass(frozen=True)
class PassBuilder:
    """Adds one pass to a graph.

    Neighbouring steps run in one DoFn, and the graph is cut only where rows are exchanged or dealt out anew. Only the
    small read tasks wait for what the pass needs, since a side input on the batches would cut it too.
    """

    planned: Pass
    analyses: Mapping[str, Analysis]
    tasks: Mapping[Stage, beam.PCollection]
    """The elements that each source is read from, by its stage."""
    read_source: Callable[[Branch], CountingDoFn]
    """Makes the DoFn that reads the main source's elements."""
    side_outputs: SideOutputs
    spool: Spool

    def build(self, ready: Iterable[beam.PCollection]) -> PassResult:
        """Add the pass, which starts once the `ready` collections are complete."""
        return self._branch(self.planned.source, list(ready))

    def _branch(self, branch: Branch, ready: list[beam.PCollection]) -> PassResult:
        stage = branch.read_plan.stage
        sent = {step.stage: self._send_branch(step, step.branch) for step in branch.steps if step.branch}
        ready = ready + [
            self._gather(step, sent[step.stage]) for step in branch.steps if step.branch and not step.exchanges
        ]
        elements = self.tasks[stage]
        if ready:
            elements |= self._label(stage, "wait") >> beam.Map(_after, *map(beam.pvalue.AsList, ready))
        read = self.read_source(branch) if stage == READ else ReadTask(branch)
        elements = self.side_outputs.run(elements, self._label(stage, "batches"), read).main
        if not branch.steps:
            return PassResult(elements, ())
        partials, segments = [], segments_of(branch.steps)
        for segment, following in zip(segments, [*(each.start for each in segments[1:]), None], strict=True):
            observes = any(step.observes for step in segment.steps)
            made = {each.analysis: self.analyses[each.analysis] for each in self.planned.makes}
            work = RunSegment(segment, following, self._saved_files(branch), made, self.spool)
            label = self._label(segment.start.stage if segment.start else stage, "steps")
            outputs = self.side_outputs.run(elements, label, work, tags=[PARTIALS] if observes else [])
            if observes:
                outputs[PARTIALS].element_type = Bulk
                partials.append(outputs[PARTIALS])
            elements = outputs.main if following is None else self._hand_on(outputs.main, following, sent)
        return PassResult(elements, tuple(partials))

    def _hand_on(self, elements: beam.PCollection, step: Step, sent: Mapping[Stage, beam.PCollection]) -> Any:
        if not step.exchanges:
            return elements | self._label(step.stage, "spread") >> Spread(lambda piece: piece[0])
        if step.lines_up:
            line_up = LineUp(transfer(f"the stream of {step.stage.name}"), self.side_outputs, self.spool, step.relay)
            elements |= self._label(step.stage, "line up") >> line_up
        inputs = (elements, sent[step.stage]) if step.branch else elements
        return inputs | self._label(step.stage, "exchange") >> Exchange(step.stage, self.side_outputs, self.spool)

    def _send_branch(self, step: Step, branch: Branch) -> beam.PCollection:
        batches = self._branch(branch, []).batches
        return self.side_outputs.run(batches, self._label(step.stage, "key"), _SendBranch(step, self.spool)).main

    def _gather(self, step: Step, sent: beam.PCollection) -> beam.PCollection:
        together = sent | self._label(step.stage, "together") >> beam.GroupByKey()
        save = _SaveBranch(step.stage, self._gathered_path(step))
        return self.side_outputs.run(together, self._label(step.stage, "save"), save).main

    def _saved_files(self, branch: Branch) -> SavedFiles:
        folder = self.side_outputs.settings.destination.folder
        artifacts = {
            each.analysis: functools.partial(self.analyses[each.analysis].loader(), each.folder(folder))
            for each in self.planned.uses
        }
        return SavedFiles(artifacts, {step.stage: self._gathered_path(step) for step in branch.steps if step.branch})

    def _gathered_path(self, step: Step) -> str:
        settings = self.side_outputs.settings
        return storage.join(settings.destination.folder, WORK, f"pass-{settings.number}-step-{step.at[1]}.arrows")

    def _label(self, stage: Stage, action: str) -> str:
        return f"Pass {self.side_outputs.settings.number + 1}: {stage.name} ({action})"


class _SendBranch(CountingDoFn):
    """Gives a branch's tables to the step's exchange or, as blocks under one key, to `_SaveBranch`."""

    def __init__(self, step: Step, spool: Spool) -> None:
        self.step, self.spool, self.gives_bulk = step, spool, step.exchanges

    def work(self, batch: Any, *_: Any) -> Iterator[tuple[str, Any]]:
        if not len(batch):
            return
        side, table = self.step.send_branch(batch)
        if self.step.exchanges:
            yield side, table
        else:
            self.counter.sent(self.step.stage, len(table), key_sum(table))
            yield side, self.spool.put(table)


class _SaveBranch(CountingDoFn):
    def __init__(self, stage: Stage, path: str) -> None:
        self.stage, self.path = stage, path

    def work(self, element: Any, *_: Any) -> Iterator[str]:
        table = concat([block.load() for block in element[1]])
        self.counter.received(self.stage, len(table), key_sum(table))
        with storage.open_write(self.path) as file:
            write_table(table, file)
        yield self.path


def _after(element: Any, *_: Any) -> Any:
    return element
