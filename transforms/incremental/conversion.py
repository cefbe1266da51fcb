"""One pass over one part runs here, on the threads of a single process.

A Beam stage ends only when all its bundles have, so parts that went through the graph's exchanges would all be finished
at the very end. Here each is finished, and durable, as soon as its own rows are through.
"""

import contextlib
import functools
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

from recordmill.schemas.errors import InputError
from recordmill.schemas.parts import KeptFile, PassRecord, Reliance
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.accounting.tolerance import RejectWatch, SureToFail
from recordmill.transforms.dataset import finished_parts
from recordmill.transforms.dataset.watching import Watched
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.exchange.spool import Spool, serialise
from recordmill.transforms.incremental.jobs import Job
from recordmill.transforms.incremental.media import AskedFiles
from recordmill.transforms.incremental.states import State, save_state
from recordmill.transforms.incremental.workshop import Workshop, tasks_of
from recordmill.transforms.incremental.writer import PartWriter
from recordmill.transforms.read.parts import Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.rows.batch import Batch, file_and_line, position_of
from recordmill.transforms.runtime.watch import Watch, watching
from recordmill.transforms.stats.collector import Collector
from recordmill.transforms.steps.running import apply_steps
from recordmill.transforms.steps.step import Context, Step

_Rows = Callable[[Context], Iterable[Batch]]
"""A function that gives some of a part's rows, and counts them in the context if it reads them."""


@dataclass(frozen=True)
class _Lane:
    """A lane holds what one thread at a time adds to."""

    context: Context
    collector: Collector


def convert_part(workshop: Workshop, job: Job) -> tuple[PassRecord, State]:
    """Run the workshop's pass over a part, and return its record and its last state.

    The results are kept for later builds, unless the work stopped early because the build is sure to fail.
    """
    scratch = workshop.work.scratch
    with tempfile.TemporaryDirectory(prefix="recordmill-", dir=scratch) as folder, _at_listed_files(workshop, job):
        return _Conversion(workshop, job, Spool(folder)).run()


class _Conversion:
    def __init__(self, workshop: Workshop, job: Job, spool: Spool) -> None:
        self._workshop, self._work, self._job = workshop, workshop.work, job
        self._folder, self._attempt = self._work.destination.folder, finished_parts.new_attempt()
        self._writer = PartWriter(self._work.spec, job.part, spool, self._folder, self._attempt)
        self._asked = AskedFiles(workshop.media, job.part)
        self._watch = Watch(files=self._asked)
        self._lanes: list[_Lane] = []
        self._idle_lanes = queue.SimpleQueue[_Lane]()
        self._states: list[KeptFile] = []
        self._saving = threading.Lock()

    def run(self) -> tuple[PassRecord, State]:
        stopped_early = False
        try:
            self._count_joined_sources() if self._job.rank is None else self._convert()
        except SureToFail:
            stopped_early = True
        state = self._last_state()
        state.counts.stopped_early = stopped_early
        for lane in self._lanes:
            self._writer.add_rejects(lane.context.counter)
        rejects, state.dropped_pairs = self._writer.write_rejects(self._work.joined)
        record = PassRecord(key=self._job.key, rejects=rejects)
        if stopped_early:
            return record, state
        self._save(state)
        writes_shards = self._work.is_last and self._job.rank is not None
        shards = self._writer.write_shards(self._workshop.check) if writes_shards else {}
        record = record.model_copy(update={"relies_on": self._reliances(), "states": self._states, "shards": shards})
        self._check_inputs()
        finished_parts.commit(self._folder, self._attempt, record)
        return record, state

    def _check_inputs(self) -> None:
        """Keep nothing that was read from a changed file. If the file were put back, a later build would adopt it."""
        files = {each.path: each for file in (*self._job.part.files, *self._work.joined.files) for each in file.stored}
        Watched(list(files.values())).check(self._folder)

    def _count_joined_sources(self) -> None:
        for step in self._work.planned.steps:
            if step.branch:
                context = self._new_lane().context
                for _ in self._workshop.branch_batches(step.branch, context):
                    self._writer.add_rejects(context.counter)

    def _convert(self) -> None:
        source, files = self._work.planned.source, self._job.part.files
        read_plan = source.readers[files[0].source].read_plan
        steps = [*(source.members[files[0].source].steps if source.members else ()), *source.steps]
        readers = [functools.partial(_read, read_plan, task) for task in tasks_of(read_plan, files)]
        slow = next((index for index, step in enumerate(steps) if step.spread_rows), None)
        if slow is None:
            self._on_all_threads(readers, steps)
        else:
            self._on_all_threads(self._pieces(readers, steps[:slow], steps[slow].spread_rows or 1), steps[slow:])

    def _pieces(self, readers: Iterable[_Rows], steps: Sequence[Step], most: int) -> Iterator[_Rows]:
        """Run the steps before a slow one on this thread, and yield their rows in pieces for the others."""
        context = self._new_lane().context
        for read in readers:
            for batch in self._apply(steps, read, context):
                size = min(most, max(len(batch) // 16, 4))
                for start in range(0, len(batch), size):
                    yield functools.partial(_just, batch.take(slice(start, start + size)))

    def _on_all_threads(self, pieces: Iterable[_Rows], steps: Sequence[Step]) -> None:
        """Run the steps on each piece in the shared pool. No thread is still at work when an error is raised."""
        running = deque[Future[None]]()
        try:
            with watching(self._watch):
                for piece in pieces:
                    running.append(self._workshop.pool.submit(self._run_piece, piece, steps))
                    if len(running) > 2 * self._workshop.threads:
                        running.popleft().result()
            while running:
                running.popleft().result()
        finally:
            wait([future for future in running if not future.cancel()])

    def _run_piece(self, rows: _Rows, steps: Sequence[Step]) -> None:
        try:
            lane = self._idle_lanes.get_nowait()
        except queue.Empty:
            lane = self._new_lane()
        with watching(self._watch):
            for batch in self._apply(steps, rows, lane.context):
                if self._work.is_last and len(batch):
                    for records in encode_batch(batch, self._work.spec, lane.context.counter):
                        lane.collector.add(records)
                        self._writer.add_records(records)
        self._idle_lanes.put(lane)

    def _apply(self, steps: Sequence[Step], rows: _Rows, context: Context) -> Iterator[Batch]:
        """Apply steps, and between batches hand on whatever must not pile up in memory."""
        self._check()
        for batch in apply_steps(steps, rows(context), context):
            yield batch
            self._check()
            self._writer.add_rejects(context.counter)
            for name, partial in list(context.partials.items()):
                if partial and partial.is_large:
                    del context.partials[name]
                    self._save(State([(name, serialise(partial.table()))]))

    def _check(self) -> None:
        self._workshop.check()
        if self._work.is_last and self._workshop.monitor.singleton(RejectWatch).sure_to_fail:
            raise SureToFail

    def _new_lane(self) -> _Lane:
        work, rejects = self._work, self._workshop.monitor.singleton(RejectWatch)
        counter = RowCounter(work.is_last, functools.partial(rejects.note_rejects, work.spec.checks))
        context = Context(counter, self._workshop.artifacts.by_name, work.analyses)
        if self._job.rank is not None:
            context.state.update(self._workshop.gathered())
        self._lanes.append(lane := _Lane(context, Collector(work.spec, work.repeats)))
        return lane

    def _save(self, state: State) -> None:
        with self._saving:
            self._states.append(save_state(state, self._folder, f"{self._attempt}/{len(self._states)}.state"))

    def _last_state(self) -> State:
        contexts = [lane.context for lane in self._lanes]
        state = State(counts=Counts.total(context.counter.counts for context in contexts))
        for context in contexts:
            state.partials += [(name, serialise(each.table())) for name, each in context.partials.items() if each]
        for lane in self._lanes[1:]:
            self._lanes[0].collector.merge(lane.collector.summaries)
        state.summaries = self._lanes[0].collector.summaries if self._lanes else {}
        for key, summary in state.summaries.items():
            summary.pack(position_of(self._job.part.files[0].index, key[0]))
        state.media = dict(sorted(self._asked.stamps.items()))
        return state

    def _reliances(self) -> dict[str, Reliance]:
        if self._job.rank is None:
            return {}
        artifacts, steps = self._workshop.artifacts, self._work.planned.steps
        wholly = {name for step in steps if not step.reports_misses for name in step.artifacts}
        wholly |= {name for name, artifact in artifacts.by_name.items() if id(artifact) in self._watch.missed}
        return {name: artifacts.reliance(name, wholly=name in wholly) for name in artifacts.by_name}


def _read(read_plan: ReadPlan, task: list[Part], context: Context) -> Iterator[Batch]:
    return read_batches(read_plan, task, context.counter)


def _just(batch: Batch, _: Context) -> list[Batch]:
    return [batch]


@contextlib.contextmanager
def _at_listed_files(workshop: Workshop, job: Job) -> Iterator[None]:
    """Give an error's position the index that its file has in the build's listing, by which the launcher names it."""
    try:
        yield
    except InputError as error:
        if error.position is not None:
            parts = job.part, workshop.work.joined
            listed = {f.index: index for part in parts for f, index in zip(part.files, part.listed_as, strict=True)}
            file, line = file_and_line(error.position)
            error.position = position_of(listed[file], line)
        raise
