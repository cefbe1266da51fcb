"""The default number of threads of a local build."""

import math

from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.sources.registry import reader_class
from recordmill.transforms.steps.base.step import RowEffect
from recordmill.transforms.storage.streams import compression_of

_BYTES_PER_WORKER = 256 << 10
"""A quarter of the smallest read task, since records are often several times as large as their input."""
_MIN_WORKERS = 2


def default_workers(plan: Plan, cores: int) -> int:
    """Return one worker for each core, or fewer if the input is too small to keep them all busy.

    Every file counts for at least one worker, since it may be a partition, or be slow to fetch.
    """
    if _may_grow(plan):
        return cores
    sizes = [each.size for file in plan.inputs.files for each in file.aligned or (file,)]
    wanted = sum(math.ceil(size / _BYTES_PER_WORKER) for size in sizes)
    return min(max(wanted, _MIN_WORKERS), cores)


def _may_grow(plan: Plan) -> bool:
    """Return whether the work may be far more than the size of the input suggests."""
    return (
        bool(plan.inputs.joined)
        or any(file.encoded or compression_of(file.path) for file in plan.inputs.files)
        or any(reader_class(source.format).is_compact for source in plan.spec.all_sources)
        or any(node.step.slow or node.shuffles or node.effect is RowEffect.MORE for node in plan.graph.all_nodes)
    )
