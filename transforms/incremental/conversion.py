"""Conversion of one partition in one pass: the usual phases, run on the in-process engine.

A Beam stage ends only when all its bundles have. If partitions went through the build's own shuffles, none would be
finished before the very end, and a kill would lose them all. Here each is checkpointed as soon as it is done.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import Shard
from recordmill.schemas.partitions import KeptFile, PassRecord, Reliance
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.dataset import checkpoints
from recordmill.transforms.dataset.input_files import InputSnapshot
from recordmill.transforms.engine.analyses import partials_of
from recordmill.transforms.engine.in_process import run_in_process
from recordmill.transforms.engine.phases import Channel, Program
from recordmill.transforms.engine.steps import RunSteps
from recordmill.transforms.engine.tasks import COUNTS
from recordmill.transforms.engine.writing import SUMMARIES, EncodeRecords, Pieces, add_rejects, add_shards
from recordmill.transforms.incremental.artifacts import ArtifactDigests
from recordmill.transforms.incremental.jobs import Job, StoredResult
from recordmill.transforms.incremental.media import RequestedFiles
from recordmill.transforms.incremental.states import State, save_state
from recordmill.transforms.incremental.worker_cache import WorkerCache
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.output.dropped import write_reject_files
from recordmill.transforms.output.order import RecordSink
from recordmill.transforms.output.shard_plan import ShardId, files_with_shards
from recordmill.transforms.output.shard_writer import write_shard
from recordmill.transforms.rows.batch import LINE_BITS, POSITION, file_and_line, position_of
from recordmill.transforms.runtime.dependencies import Dependencies, record_dependencies
from recordmill.transforms.shuffle import runs
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import integers_of
from recordmill.transforms.shuffle.spill import SpillStore, deserialise, serialise
from recordmill.transforms.stats.collector import Summary, SummaryKey
from recordmill.transforms.steps.base.context import Branch, PlannedStep
from recordmill.transforms.steps.base.row_analysis import ROW_ID
from recordmill.transforms.steps.base.step import PrefixSumStep, changed
from recordmill.transforms.storage import prefetch, storage

_Channels = dict[Channel, list[Any]]
_PENDING_BYTES = 512 << 10
"""Summaries that a later build may add to wait in the last state until they reach this size, and then get a file."""


def convert_partition(cache: WorkerCache, job: Job, artifacts: ArtifactDigests) -> tuple[PassRecord, State]:
    """Run one pass over a partition, and return its record and its last state.

    The result is checkpointed, unless the work stopped early because the build is sure to fail.
    """
    with _start_conversion(cache, job, artifacts) as conversion:
        return conversion.run()


def add_summaries(
    cache: WorkerCache, job: Job, artifacts: ArtifactDigests, earlier: StoredResult, last: State
) -> tuple[PassRecord, State]:
    """Extend a valid earlier result with the summaries of more rows, and return the new record and last state.

    Args:
        cache: The worker's cache, for a pass that has a `selecting_list`.
        job: The partition to read.
        artifacts: The partition's artifacts, in which that list holds only the rows to add.
        earlier: The result to extend.
        last: Its last state.
    """
    with _start_conversion(cache, job, artifacts) as conversion:
        return conversion.extend(earlier, last)


@contextlib.contextmanager
def _start_conversion(cache: WorkerCache, job: Job, artifacts: ArtifactDigests) -> Iterator["_Conversion"]:
    with (
        tempfile.TemporaryDirectory(prefix="recordmill-", dir=cache.config.scratch) as folder,
        _translate_error_position(cache, job),
        prefetch.preloaded(_files_to_preload(cache, job)),
    ):
        yield _Conversion(cache, job, artifacts, SpillStore(folder))


def _files_to_preload(cache: WorkerCache, job: Job) -> list[storage.FileInfo]:
    """Return a small partition's files. The converting threads are few, so they should not wait for a store."""
    files = job.partition.files
    if job.partition_index is None or job.partition.size > prefetch.SMALL_BYTES:
        return []
    if cache.config.planned.source.readers[files[0].source].read_plan.options.format == "files":
        return []
    return list(dict.fromkeys(each for file in files for each in file.stored))


class _Conversion:
    """One attempt at converting a partition. It writes into a subfolder of its own in the version's folder."""

    def __init__(self, cache: WorkerCache, job: Job, artifacts: ArtifactDigests, spill: SpillStore) -> None:
        self._cache, self._config, self._job, self._artifacts = cache, cache.config, job, artifacts
        self._folder, self._attempt = self._config.destination.folder, checkpoints.new_attempt_folder()
        self._builder = cache.new_pass(spill, artifacts.by_name, is_last=self._config.is_last)
        spec = self._config.spec
        self._sink = RecordSink((spec.output,) * len(spec.split_names), spec.seed, reordered=False)
        self._shard_inputs = files_with_shards(spec, job.partition.files)
        self._requested = RequestedFiles(cache.media, job.partition)
        self._dependencies = Dependencies(files=self._requested)
        self._state = State()
        self._saved_states: list[KeptFile] = []

    def run(self) -> tuple[PassRecord, State]:
        channels = self._run_steps()
        stopped_early = any(counts.stopped_early for _, counts in channels[COUNTS])
        has_shards = self._config.is_last and self._job.partition_index is not None and not stopped_early
        channels, rejects, shards = self._write_files(channels, has_shards=has_shards)
        self._complete_state(channels)
        if stopped_early:
            return PassRecord(key=self._job.key, rejects=rejects), self._state
        self._save(self._state)
        record = PassRecord(
            key=self._job.key, relies_on=self._reliances(), states=self._saved_states, shards=shards, rejects=rejects
        )
        self._check_inputs()
        checkpoints.commit(self._folder, self._attempt, record)
        return record, self._state

    def extend(self, earlier: StoredResult, last: State) -> tuple[PassRecord, State]:
        """Read only the listed rows. The earlier result read them all, so its counts and dependencies still hold."""
        assert self._config.selecting_list and last.summarized is not None
        listed = self._artifacts.by_name[self._config.selecting_list]
        self._state.partials = list(last.partials)
        for file in earlier.record.states[:-1]:
            self._saved_states.append(file.model_copy(update={"path": self._next_state_path()}))
            path = storage.join(self._folder, self._saved_states[-1].path)
            storage.link(storage.join(earlier.folder, file.path), path)
        channels = self._run_steps(only_positions=np.sort(integers_of(listed, POSITION)))
        self._store_partials(channels[partials_of(self._builder.info).runs])
        summarized = np.append(last.summarized, integers_of(listed, ROW_ID))
        state = replace(last, partials=self._state.partials, summarized=summarized)
        self._save(state)
        return earlier.record.model_copy(update={"states": self._saved_states}), state

    def _run_steps(self, only_positions: Indices | None = None) -> _Channels:
        """Run the steps on the shared threads. The job for the joined sources only counts their rows and rejects."""
        config, source, files = self._config, self._config.planned.source, self._job.partition.files
        if self._job.partition_index is None:
            for step in source.steps:
                if step.second_source:
                    self._builder.add_segments(step.second_source, RunSteps)
        else:
            reader = source.readers[files[0].source]
            steps = (*(reader.steps if source.sources else ()), *source.steps)
            steps = tuple(_numbering_from(position_of(files[0].index), step) for step in steps)
            encode = partial(EncodeRecords, spec=config.spec, sink=self._sink, repeats=config.repeats)
            if only_positions is not None:
                wanted = set(np.unique(only_positions >> LINE_BITS).tolist())
                files = tuple(file for file in files if file.index in wanted)
            branch = Branch(replace(reader.read_plan, only_positions=only_positions), files, steps=steps)
            self._builder.add_segments(branch, encode if config.is_last else RunSteps)
        with record_dependencies(self._dependencies):
            return run_in_process(self._builder.program, self._cache.threads)

    def _write_files(
        self, channels: _Channels, *, has_shards: bool
    ) -> tuple[_Channels, list[KeptFile], dict[int, list[Shard]]]:
        """Run the writing phases. Return the remaining channels, the reject files, and the shards of each split."""
        program, info = Program(initial_elements=dict(channels)), self._builder.info
        rejects_channel, shards_channel = add_rejects(program, info, self._write_rejects), None
        if has_shards:
            files = [[file.index for file in split] for split in self._shard_inputs]
            shards_channel = add_shards(program, info, self._sink, files, self._write_shard)
        channels = run_in_process(program)
        shards: dict[int, list[Shard]] = {}
        for split, shard in channels[shards_channel] if shards_channel else ():
            shards.setdefault(split, []).append(shard)
        return channels, channels[rejects_channel], shards

    def _complete_state(self, channels: _Channels) -> None:
        """Move the partial results, counts, summaries, media stamps and summarized rows into the last state."""
        received = self._store_partials(channels[partials_of(self._builder.info).runs])
        self._state.counts = Counts.total([received, *(counts for _, counts in channels[COUNTS])])
        self._state.summaries = self._compact_summaries(channels[SUMMARIES])
        self._state.media = dict(sorted(self._requested.stamps.items()))
        if name := self._config.selecting_list:
            self._state.summarized = integers_of(self._artifacts.by_name[name], ROW_ID)

    def _write_rejects(self, bucket: Bucket) -> Iterator[KeptFile]:
        """Write one bucket's rejected and dropped rows, and yield the files."""
        names = {file.index: file.name for file in (*self._job.partition.files, *self._config.joined.files)}
        folder = storage.join(self._folder, self._attempt)
        paths, pairs = write_reject_files(bucket, folder, names, self._config.forgotten)
        for path in paths:
            if file := storage.info(storage.join(folder, path)):
                yield KeptFile(path=f"{self._attempt}/{path}", bytes=file.size)
        self._state.dropped_pairs |= pairs

    def _write_shard(self, shard_id: ShardId, pieces: Pieces) -> Iterator[tuple[int, Shard]]:
        """Write a shard, and yield it with its split's index. An empty shard is kept only with `shards: per_file`."""
        pieces, inputs = list(pieces), self._shard_inputs[shard_id.split]
        if pieces or inputs:
            self._cache.check()
            written = write_shard(self._config.spec, storage.join(self._folder, self._attempt), shard_id, pieces)
            changes = {
                "path": f"{self._attempt}/{written.path}",
                "index": written.index and f"{self._attempt}/{written.index}",
                "input": inputs[shard_id.index].name.encode(errors="replace").decode() if inputs else None,
            }
            yield shard_id.split, written.model_copy(update=changes)

    def _store_partials(self, partial_runs: Iterable[runs.Run]) -> Counts:
        """Store the runs of partial results in states of bounded size, and return their row counts."""
        counter, size = RowCounter(), 0
        for run in partial_runs:
            if size >= runs.RUN_BYTES:
                self._save(State(self._state.partials))
                self._state.partials, size = [], 0
            self._state.partials.append((run.tag, serialise(run.block.load())))
            counter.received(partials_of(self._builder.info).stage, len(run.block), run.key_sum)
            size += run.block.nbytes
        if self._config.selecting_list and self._state.partials:
            self._keep_last_state_small()
        return counter.counts

    def _keep_last_state_small(self) -> None:
        """Move the summaries to a state of their own, or join them if few. `extend` replaces the last state."""
        partials = self._state.partials
        if sum(len(content) for _, content in partials) >= _PENDING_BYTES:
            self._save(State(partials))
            self._state.partials = []
        else:
            table = runs.concat([deserialise(content) for _, content in partials])
            self._state.partials = [(partials[0][0], serialise(table))]

    def _compact_summaries(self, summaries: Iterable[tuple[SummaryKey, Summary]]) -> dict[SummaryKey, Summary]:
        """Merge the threads' summaries, and compact them for storage."""
        merged: dict[SummaryKey, Summary] = {}
        for key, summary in summaries:
            if merged.setdefault(key, summary) is not summary:
                merged[key].merge(summary)
        for key, summary in merged.items():
            summary.shrink(position_of(self._job.partition.files[0].index, key[0]))
        return merged

    def _save(self, state: State) -> None:
        self._saved_states.append(save_state(state, self._folder, self._next_state_path()))

    def _next_state_path(self) -> str:
        return f"{self._attempt}/{len(self._saved_states)}.state"

    def _check_inputs(self) -> None:
        """Raise if an input changed meanwhile. If it were then restored, a later build would reuse wrong data."""
        files = {
            each.path: each for file in (*self._job.partition.files, *self._config.joined.files) for each in file.stored
        }
        InputSnapshot(list(files.values())).check(self._folder)

    def _reliances(self) -> dict[str, Reliance]:
        """Return how much of each artifact the result depends on."""
        if self._job.partition_index is None:
            return {}
        artifacts, steps = self._artifacts, self._config.planned.steps
        wholly = {name for step in steps for name, is_whole in step.artifacts.items() if is_whole}
        wholly |= {name for name, artifact in artifacts.by_name.items() if id(artifact) in self._dependencies.missed}
        names = [name for name in artifacts.by_name if name != self._config.selecting_list]  # See `add_summaries`.
        return {name: artifacts.reliance(name, wholly=name in wholly) for name in names}


def _numbering_from(position: int, planned: PlannedStep) -> PlannedStep:
    """Make a step that numbers its rows anew, as `pack` does, start at a position."""
    is_numbering = isinstance(planned.step, PrefixSumStep)
    return replace(planned, step=changed(planned.step, first_position=position)) if is_numbering else planned


@contextlib.contextmanager
def _translate_error_position(cache: WorkerCache, job: Job) -> Iterator[None]:
    """Translate the file index in an `InputError` from the partition's numbering to the build's."""
    try:
        yield
    except InputError as error:
        if error.position is not None:
            partitions = job.partition, cache.config.joined
            listed = {
                f.index: index for each in partitions for f, index in zip(each.files, each.input_indices, strict=True)
            }
            file, line = file_and_line(error.position)
            error.position = position_of(listed[file], line)
        raise
