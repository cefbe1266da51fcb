"""One pass over one part: the usual phases, on the in-process engine.

A Beam stage ends only when all its bundles have, so parts that went through the build's own shuffles would all be
finished at the very end. Here each is finished, and durable, as soon as its own rows are through.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import Shard
from recordmill.schemas.parts import KeptFile, PassRecord, Reliance
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.dataset import finished_parts
from recordmill.transforms.dataset.watching import Watched
from recordmill.transforms.engine.analyses import partials_of
from recordmill.transforms.engine.in_process import run_in_process
from recordmill.transforms.engine.phases import Channel, Program
from recordmill.transforms.engine.steps import RunSteps
from recordmill.transforms.engine.tasks import COUNTS
from recordmill.transforms.engine.writing import SUMMARIES, EncodeRecords, Pieces, add_rejects, add_shards
from recordmill.transforms.incremental.jobs import Job
from recordmill.transforms.incremental.media import AskedFiles
from recordmill.transforms.incremental.states import State, save_state
from recordmill.transforms.incremental.workshop import Workshop
from recordmill.transforms.output.dropped import first_pairs, write_dropped
from recordmill.transforms.output.order import Sink
from recordmill.transforms.output.rejects import write_rejects
from recordmill.transforms.output.sharding import ShardId, files_with_shards
from recordmill.transforms.output.shards import write_shard
from recordmill.transforms.rows.batch import file_and_line, position_of
from recordmill.transforms.runtime.watch import Watch, watching
from recordmill.transforms.shuffle import runs
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.spill import Spool, serialise
from recordmill.transforms.stats.collector import Key, Summary
from recordmill.transforms.steps.base.step import Branch
from recordmill.transforms.storage import storage


def convert_part(workshop: Workshop, job: Job) -> tuple[PassRecord, State]:
    """Run the workshop's pass over a part, and return its record and its last state.

    The results are kept for later builds, unless the work stopped early because the build is sure to fail.
    """
    scratch = workshop.work.scratch
    with tempfile.TemporaryDirectory(prefix="recordmill-", dir=scratch) as folder, _at_listed_files(workshop, job):
        return _Conversion(workshop, job, Spool(folder)).run()


class _Conversion:
    """Writes into a folder of its own, the attempt, below the version's."""

    def __init__(self, workshop: Workshop, job: Job, spool: Spool) -> None:
        self._workshop, self._work, self._job = workshop, workshop.work, job
        self._folder, self._attempt = self._work.destination.folder, finished_parts.new_attempt()
        self._builder = workshop.new_pass(spool, is_last=self._work.is_last)
        spec = self._work.spec
        self._sink = Sink((spec.output,) * len(spec.split_names), spec.seed, spool, exchanged=False)
        self._shard_inputs = files_with_shards(spec, job.part.files)
        self._asked = AskedFiles(workshop.media, job.part)
        self._watch = Watch(files=self._asked)
        self._state = State()
        self._saved_states: list[KeptFile] = []

    def run(self) -> tuple[PassRecord, State]:
        channels, info, state = self._run_steps(), self._builder.info, self._state
        stopped_early = any(counts.stopped_early for _, counts in channels[COUNTS])
        writing, shards = Program(seeds=dict(channels)), None
        rejects = add_rejects(writing, info, self._write_rejects)
        if self._work.is_last and self._job.rank is not None and not stopped_early:
            files = [[file.index for file in split] for split in self._shard_inputs]
            shards = add_shards(writing, info, self._sink, files, self._write_shard)
        channels = run_in_process(writing)
        received = self._keep_partials(channels[partials_of(info).runs])
        state.counts = Counts.total([received, *(counts for _, counts in channels[COUNTS])])
        state.summaries = self._packed(channels[SUMMARIES])
        state.media = dict(sorted(self._asked.stamps.items()))
        record = PassRecord(key=self._job.key, rejects=channels[rejects])
        if stopped_early:
            return record, state
        self._save(state)
        by_split: dict[int, list[Shard]] = {}
        for split, shard in channels[shards] if shards else ():
            by_split.setdefault(split, []).append(shard)
        changes = {"relies_on": self._reliances(), "states": self._saved_states, "shards": by_split}
        record = record.model_copy(update=changes)
        self._check_inputs()
        finished_parts.commit(self._folder, self._attempt, record)
        return record, state

    def _run_steps(self) -> dict[Channel, list[Any]]:
        """Read the part on the shared threads or, in the job of the joined sources, only count those."""
        work, source, files = self._work, self._work.planned.source, self._job.part.files
        if self._job.rank is None:
            for step in source.steps:
                if step.branch:
                    self._builder.add_segments(step.branch, RunSteps)
        else:
            reader = source.readers[files[0].source]
            steps = (*(reader.steps if source.members else ()), *source.steps)
            encode = partial(EncodeRecords, spec=work.spec, sink=self._sink, repeats=work.repeats)
            self._builder.add_segments(
                Branch(reader.read_plan, files, steps=steps), encode if work.is_last else RunSteps
            )
        with watching(self._watch):
            return run_in_process(self._builder.program, self._workshop.threads)

    def _write_rejects(self, bucket: Bucket) -> Iterator[KeptFile]:
        names = {file.index: file.name for file in (*self._job.part.files, *self._work.joined.files)}
        folder = storage.join(self._folder, self._attempt)
        for path in filter(None, (write(bucket, folder, names) for write in (write_rejects, write_dropped))):
            if file := storage.info(storage.join(folder, path)):
                yield KeptFile(path=f"{self._attempt}/{path}", bytes=file.size)
        self._state.dropped_pairs |= first_pairs(bucket, names)

    def _write_shard(self, place: ShardId, pieces: Pieces) -> Iterator[tuple[int, Shard]]:
        """Write a shard, and yield it with its split. Only `shards: per_file` keeps one that has no records."""
        pieces, inputs = list(pieces), self._shard_inputs[place.split]
        if pieces or inputs:
            self._workshop.check()
            written = write_shard(self._work.spec, storage.join(self._folder, self._attempt), place, pieces)
            changes = {
                "path": f"{self._attempt}/{written.path}",
                "index": written.index and f"{self._attempt}/{written.index}",
                "input": inputs[place.index].name.encode(errors="replace").decode() if inputs else None,
            }
            yield place.split, written.model_copy(update=changes)

    def _keep_partials(self, held: Iterable[runs.Run]) -> Counts:
        """Put the runs of partial results into states of bounded size, and return the count of their rows."""
        counter, size = RowCounter(), 0
        for run in held:
            if size >= runs.RUN_BYTES:
                self._save(State(self._state.partials))
                self._state.partials, size = [], 0
            self._state.partials.append((run.side, serialise(run.block.load())))
            counter.received(partials_of(self._builder.info).stage, len(run.block), run.key_sum)
            size += run.block.nbytes
        return counter.counts

    def _packed(self, summaries: Iterable[tuple[Key, Summary]]) -> dict[Key, Summary]:
        """Merge the threads' summaries, and shrink them for storing."""
        merged: dict[Key, Summary] = {}
        for key, summary in summaries:
            if merged.setdefault(key, summary) is not summary:
                merged[key].merge(summary)
        for key, summary in merged.items():
            summary.pack(position_of(self._job.part.files[0].index, key[0]))
        return merged

    def _save(self, state: State) -> None:
        path = f"{self._attempt}/{len(self._saved_states)}.state"
        self._saved_states.append(save_state(state, self._folder, path))

    def _check_inputs(self) -> None:
        """Keep nothing that was read from a changed file. If the file were put back, a later build would adopt it."""
        files = {each.path: each for file in (*self._job.part.files, *self._work.joined.files) for each in file.stored}
        Watched(list(files.values())).check(self._folder)

    def _reliances(self) -> dict[str, Reliance]:
        if self._job.rank is None:
            return {}
        artifacts, steps = self._workshop.used, self._work.planned.steps
        wholly = {name for step in steps if not step.reports_misses for name in step.artifacts}
        wholly |= {name for name, artifact in artifacts.by_name.items() if id(artifact) in self._watch.missed}
        return {name: artifacts.reliance(name, wholly=name in wholly) for name in artifacts.by_name}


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
