"""What the workers of one process share during an incremental pass: its artifacts, joined sources and threads."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Stage
from recordmill.transforms.dataset.input_files import MediaFolder
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.engine.in_process import Threads, run_in_process
from recordmill.transforms.engine.passes import PassBuilder
from recordmill.transforms.engine.phases import Delivery, Program
from recordmill.transforms.engine.sources import SourceChannel
from recordmill.transforms.engine.tasks import CountingTask, Environment, PassInfo
from recordmill.transforms.engine.workspace import MemoryWorkspace, VersionWorkspace
from recordmill.transforms.incremental.artifacts import ArtifactDigests
from recordmill.transforms.incremental.media import MediaStamps
from recordmill.transforms.incremental.partitions import Partition
from recordmill.transforms.incremental.row_lists import ByPartition
from recordmill.transforms.plan.passes import Pass, Repeats
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.offload import available_cores
from recordmill.transforms.shuffle.spill import SpillStore
from recordmill.transforms.sources.batches import read_batches
from recordmill.transforms.sources.input_files import ByteRange
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.tasks import plan_tasks, tasks_in_order
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.context import Branch, Context, PlannedStep
from recordmill.transforms.text.token_search import TokenSearch

_caches: weakref.WeakValueDictionary[tuple[str, int], "WorkerCache"] = weakref.WeakValueDictionary()
_caches_lock = threading.Lock()


@dataclass(frozen=True)
class PassConfig:
    """Everything that a worker needs to run one pass over any partition."""

    spec: Spec
    version: VersionWorkspace
    pass_index: int
    planned: Pass
    analyses: Mapping[str, Analysis]
    """The analyses that the pass computes. The last pass has none."""
    loaders: Mapping[str, Callable[[], Any]]
    """A function that loads each artifact that the pass uses."""
    repeats: Mapping[str, Repeats]
    joined: Partition
    input_names: Sequence[str]
    """The name of each file in the build's listing."""
    forgotten: TokenSearch | None
    """The tokens that no reject may show."""
    media: Sequence[MediaFolder]
    scratch: str | None
    """A folder for temporary files, or None for the worker's own."""
    shared_folder: str | None
    """On a cluster, where a partition's rows wait, since they may not fit the worker's disk."""
    threads: int | None
    """The number of converting threads in a process, or None for one per core."""

    @property
    def destination(self) -> Destination:
        return self.version.destination

    @property
    def is_last(self) -> bool:
        return not self.analyses

    @property
    def selecting_list(self) -> str | None:
        """If the pass does nothing but summarize the rows of one list, the name of that list."""
        only = next(iter(self.analyses.values())) if len(self.analyses) == 1 else None
        return only.analysis.selected_by if isinstance(only, ByPartition) else None


class WorkerCache(MemoryWorkspace):
    """A process's loaded artifacts, joined sources and thread pool. It is the workspace of each partition's phases."""

    def __init__(self, config: PassConfig) -> None:
        super().__init__()
        self.config = config
        self.threads = Threads(config.threads or available_cores())
        self.artifact_digests = ArtifactDigests({name: load() for name, load in config.loaders.items()})
        steps = config.planned.source.all_steps
        self.media = MediaStamps(config.media, steps, config.destination.folder)
        self._lock = threading.Lock()
        self._broadcasts: dict[str, Any] = {}

    @classmethod
    def of(cls, config: PassConfig) -> "WorkerCache":
        """Return this process's cache for a pass, creating it if needed. It lives as long as any task refers to it."""
        key = config.destination.folder, config.pass_index
        with _caches_lock:
            return _caches.get(key) or _caches.setdefault(key, cls(config))

    def new_pass(self, spill: SpillStore, artifacts: Mapping[str, Any], *, is_last: bool) -> PassBuilder:
        """Return a builder with an empty program, in which each branch reads its own `files`."""
        environment = Environment(self, spill, shared_folder=self.config.shared_folder)
        program, info = Program(), PassInfo(environment, self.config.pass_index, is_last)
        loaders = {name: partial(artifacts.get, name) for name in artifacts}
        return PassBuilder(program, info, partial(_add_source, program), loaders, self.config.analyses)

    def load_broadcast(self, name: str, step: PlannedStep) -> Any:
        """Read a joined source once for all partitions. A separate job counts its rows and keeps its rejects."""
        assert step.second_source is not None
        with self._lock:
            if name not in self._broadcasts:
                builder = self.new_pass(SpillStore(), self.artifact_digests.by_name, is_last=False)
                builder.add_second_source(step, step.second_source)
                run_in_process(builder.program)
                self._broadcasts[name] = super().load_broadcast(name, step)
                self.tables.clear()
            return self._broadcasts[name]

    def check(self) -> None:
        self.config.version.check()

    def add_rejects(self, stage: Stage, place: tuple[int, ...], rows: int) -> None:
        self.config.version.add_rejects(stage, place, rows)

    @property
    def sure_to_fail(self) -> bool:
        return self.config.version.sure_to_fail


def _add_source(program: Program, branch: Branch) -> SourceChannel:
    """Add a branch's read tasks. They depend only on its files, so sums in the statistics are reproducible."""
    planned = plan_tasks(branch.read_plan, branch.files, coarse=True)
    if branch.read_plan.only_positions is None:
        tasks = tasks_in_order(branch.read_plan, planned)
    else:  # Finding where to cut a file would take as long as finding the wanted rows, which are usually few.
        tasks = [*planned.whole, *([ByteRange(each.file)] for each in planned.ranges if not each.start)]
    channel = program.create(f"{branch.read_plan.stage.name}: tasks", tasks)
    return SourceChannel(channel, lambda branch: partial(_read, branch.read_plan), Delivery.AS_WRITTEN)


def _read(read_plan: ReadPlan, byte_ranges: list[ByteRange], task: CountingTask, _: Context) -> Iterator[Batch]:
    return read_batches(read_plan, byte_ranges, task.counter)
