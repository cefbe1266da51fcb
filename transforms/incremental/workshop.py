"""The workers of one process share what is costly in a pass: its artifacts, joined sources and threads."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.dataset.watching import MediaFolder
from recordmill.transforms.incremental.media import MediaStamps
from recordmill.transforms.incremental.parts import SourcePart
from recordmill.transforms.incremental.reliance import Artifacts
from recordmill.transforms.plan.passes import Pass
from recordmill.transforms.plan.repeats import Repeats
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.read.tasks import plan_tasks, tasks_in_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.monitor import monitor_of
from recordmill.transforms.runtime.offload import available_cores
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.running import apply_steps
from recordmill.transforms.steps.step import Branch, Context

_workshops: weakref.WeakValueDictionary[tuple[str, int], "Workshop"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


@dataclass(frozen=True)
class PartPass:
    """This is all that a worker knows of a pass over the parts."""

    spec: Spec
    destination: Destination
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
    def is_last(self) -> bool:
        return not self.analyses


class Workshop:
    """Each thing is loaded when it is first needed, since most parts of most builds are only reused."""

    def __init__(self, work: PartPass) -> None:
        self.work, self.monitor = work, monitor_of(work.destination.version)
        self.threads = work.threads or available_cores()
        self.pool = ThreadPoolExecutor(self.threads, "recordmill-part")
        self.artifacts = Artifacts({name: load() for name, load in work.loaders.items()})
        steps = [*work.planned.source.member_steps, *work.planned.steps]
        self.media = MediaStamps(work.media, steps, work.destination.folder)
        self._lock = threading.Lock()
        self._gathered: dict[Stage, Any] | None = None

    @classmethod
    def of(cls, work: PartPass) -> "Workshop":
        """Return this process's workshop for a pass. It lasts as long as any worker holds it."""
        key = work.destination.folder, work.number
        with _opening:
            return _workshops.get(key) or _workshops.setdefault(key, cls(work))

    def check(self) -> None:
        """Stop if the build has failed elsewhere, and keep its lease."""
        self.monitor.check()
        leases.keep_alive(self.work.destination.folder)

    def gathered(self) -> dict[Stage, Any]:
        """Return what the steps with a branch look for in their context. A job of its own counts those rows."""
        with self._lock:
            if self._gathered is None:
                context, gathered = Context(RowCounter(keep_rejects=False), self.artifacts.by_name), {}
                for step in self.work.planned.steps:
                    if step.branch:
                        batches = self.branch_batches(step.branch, context)
                        gathered[step.stage] = step.gather(step.send_branch(each)[1] for each in batches if len(each))
                self._gathered = gathered
            return self._gathered

    def branch_batches(self, branch: Branch, context: Context) -> Iterator[Batch]:
        for task in tasks_of(branch.read_plan, branch.files):
            self.check()
            yield from apply_steps(branch.steps, read_batches(branch.read_plan, task, context.counter), context)


def tasks_of(read_plan: ReadPlan, files: Sequence[InputFile]) -> list[list[Part]]:
    """Return the read tasks of some files. They depend on nothing else, so the statistics' sums do not either."""
    return tasks_in_order(read_plan, plan_tasks(read_plan, files, coarse=True))
