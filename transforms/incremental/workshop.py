"""The workers of one process share what is costly in a pass: its artifacts, joined sources and threads."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.dataset.watching import MediaFolder
from recordmill.transforms.engine.in_process import Threads, run_in_process
from recordmill.transforms.engine.passes import PassBuilder
from recordmill.transforms.engine.phases import Delivery, Program
from recordmill.transforms.engine.sources import Source
from recordmill.transforms.engine.tasks import CountingTask, PassInfo, Site
from recordmill.transforms.engine.workspace import MemoryWorkspace, VersionWorkspace
from recordmill.transforms.incremental.media import MediaStamps
from recordmill.transforms.incremental.parts import SourcePart
from recordmill.transforms.incremental.reliance import Artifacts
from recordmill.transforms.plan.passes import Pass
from recordmill.transforms.plan.repeats import Repeats
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.offload import available_cores
from recordmill.transforms.shuffle.spill import Spool
from recordmill.transforms.sources.parts import Part
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.source import read_batches
from recordmill.transforms.sources.tasks import plan_tasks, tasks_in_order
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import Branch, Context, Step

_workshops: weakref.WeakValueDictionary[tuple[str, int], "Workshop"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


@dataclass(frozen=True)
class PartPass:
    """This is all that a worker knows of a pass over the parts."""

    spec: Spec
    version: VersionWorkspace
    number: int
    planned: Pass
    analyses: Mapping[str, Analysis]
    """Those that the pass serves. The last pass has none."""
    loaders: Mapping[str, Callable[[], Any]]
    """A function that loads each artifact that it uses."""
    repeats: Mapping[str, Repeats]
    joined: SourcePart
    media: Sequence[MediaFolder]
    scratch: str | None
    """A folder for temporary files, or None for the worker's own."""
    threads: int | None
    """How many threads convert at once in a process. By default one for each core."""

    @property
    def destination(self) -> Destination:
        return self.version.destination

    @property
    def is_last(self) -> bool:
        return not self.analyses


class Workshop(MemoryWorkspace):
    """The workspace of the parts' own phases. It is opened late, since most parts of most builds are only reused."""

    def __init__(self, work: PartPass) -> None:
        super().__init__()
        self.work = work
        self.threads = Threads(work.threads or available_cores())
        self.used = Artifacts({name: load() for name, load in work.loaders.items()})
        steps = [*work.planned.source.member_steps, *work.planned.steps]
        self.media = MediaStamps(work.media, steps, work.destination.folder)
        self._lock = threading.Lock()
        self._broadcasts: dict[str, Any] = {}

    @classmethod
    def of(cls, work: PartPass) -> "Workshop":
        """Return this process's workshop for a pass. It lasts as long as any worker holds it."""
        key = work.destination.folder, work.number
        with _opening:
            return _workshops.get(key) or _workshops.setdefault(key, cls(work))

    def new_pass(self, spool: Spool, *, is_last: bool) -> PassBuilder:
        """Return a builder with an empty program, in which each branch reads its own `files`."""
        program, info = Program(), PassInfo(Site(self, spool), self.work.number, is_last)
        loaders = {name: partial(self.used.by_name.get, name) for name in self.used.by_name}
        return PassBuilder(program, info, partial(_add_source, program), loaders, self.work.analyses)

    def load_broadcast(self, name: str, step: Step) -> Any:
        """Read a second source once for all the parts. A job of its own counts its rows and keeps its rejects."""
        assert step.branch is not None
        with self._lock:
            if name not in self._broadcasts:
                builder = self.new_pass(Spool(), is_last=False)
                builder.add_second_source(step, step.branch)
                run_in_process(builder.program)
                self._broadcasts[name] = super().load_broadcast(name, step)
                self.tables.clear()
            return self._broadcasts[name]

    def check(self) -> None:
        self.work.version.check()

    def note_rejects(self, stage: Stage, place: tuple[int, ...], rows: int) -> None:
        self.work.version.note_rejects(stage, place, rows)

    @property
    def sure_to_fail(self) -> bool:
        return self.work.version.sure_to_fail


def _add_source(program: Program, branch: Branch) -> Source:
    """Add a branch's read tasks. They depend on its files alone, so the statistics' sums do too."""
    tasks = tasks_in_order(branch.read_plan, plan_tasks(branch.read_plan, branch.files, coarse=True))
    channel = program.seed(f"{branch.read_plan.stage.name}: tasks", tasks)
    return Source(channel, lambda branch: partial(_read, branch.read_plan), Delivery.AS_WRITTEN)


def _read(read_plan: ReadPlan, parts: list[Part], task: CountingTask, _: Context) -> Iterator[Batch]:
    return read_batches(read_plan, parts, task.counter)
