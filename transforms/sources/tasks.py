"""Division of a source's files into read tasks of about equal size. A task is a list of byte ranges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from recordmill.transforms.sources.batches import reader_for
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.streams import compression_of

TASK_BYTES = (1 << 20, 32 << 20)
"""The minimum and maximum input of one task. Within these bounds, the input is cut into `_TARGET_TASKS` tasks."""
_TARGET_TASKS = 48
_MAX_STRIPES = 8
_FILE_OVERHEAD = 4 << 10
"""The cost of opening a file, in bytes of input."""
_EXPANSION = 5
"""The assumed ratio of size in memory to size on disk, for compressed and columnar files."""


@dataclass(frozen=True)
class ReadTasks:
    """The read tasks of one source."""

    whole: tuple[list[ByteRange], ...] = ()
    """The tasks that read whole files. Small files share a task."""
    ranges: tuple[ByteRange, ...] = ()
    """Even byte ranges of the large files. They become tasks once a pre-scan has found where rows begin."""
    limit: int | None = None
    """The maximum number of rows to read. With a limit there is a single task."""


def plan_tasks(
    read_plan: ReadPlan, files: Sequence[InputFile], limit: int | None = None, *, coarse: bool = False
) -> ReadTasks:
    """Return the tasks that read the files.

    Args:
        read_plan: How to read the source.
        files: Its files, in order.
        limit: The maximum number of rows to read.
        coarse: Whether to raise the minimum task size, so that a small input makes fewer tasks.
    """
    if not files:
        return ReadTasks(limit=limit)
    if limit is not None:
        return ReadTasks(([ByteRange(file) for file in files],), (), limit)
    # A task's fixed cost grows with the number of columns, but `size_factor` only with its square root.
    min_bytes, max_bytes = TASK_BYTES[0] * max(read_plan.size_factor**2, 4 if coarse else 1), TASK_BYTES[1]
    total = sum(file.size + _FILE_OVERHEAD for file in files)
    target = min(max(total * read_plan.size_factor // _TARGET_TASKS, min_bytes), max_bytes)
    reader = reader_for(read_plan)
    whole: list[list[ByteRange]] = []
    ranges: list[ByteRange] = []
    free_bytes = 0
    streamed = _archives_to_keep_whole(files)
    for file in files:
        if streamed and file.archives[0].path in streamed:
            if not whole or whole[-1][-1].file.archives[0] != file.archives[0]:
                whole.append([])
            whole[-1].append(ByteRange(file))
            free_bytes = 0
            continue
        is_streamed = file.encoded or members.in_zip(file.path)
        if file.size > target and not is_streamed and reader.is_splittable(file):
            count = -(-file.size // target)
            ranges += [
                ByteRange(file, *cut) for cut in pairwise(file.size * index // count for index in range(count + 1))
            ]
            free_bytes = 0
            continue
        if file.size >= free_bytes:
            whole.append([])
            free_bytes = target
        whole[-1].append(ByteRange(file))
        free_bytes -= file.size + _FILE_OVERHEAD
    return ReadTasks(tuple(whole), tuple(ranges))


def stripe_large_files(
    tasks: Sequence[list[ByteRange]], read_plans: Sequence[ReadPlan], workers: int
) -> list[list[ByteRange]]:
    """Replace the task of each large, local, unsplittable file by several that each parse every n-th block.

    Args:
        tasks: The tasks that read whole files.
        read_plans: The plan of each source, by `InputFile.source`.
        workers: The number of workers. A file gets stripes in proportion to its part of the input.
    """
    total, striped = sum(byte_range.size for task in tasks for byte_range in task), []
    for task in tasks:
        file = task[0].file
        stripes = min(round(workers * file.size / max(total, 1)), _MAX_STRIPES)
        is_large = len(task) == 1 and file.size > TASK_BYTES[0] and not storage.is_remote(file.path)
        if is_large and stripes > 1 and reader_for(read_plans[file.source]).supports_stripes(file):
            striped += [[ByteRange(file, stripe=stripe, stripes=stripes)] for stripe in range(stripes)]
        else:
            striped.append(task)
    return striped


def expected_bytes(read_plan: ReadPlan, files: Sequence[InputFile]) -> int:
    """Estimate the memory that all the rows of the files would take."""
    is_compact = reader_for(read_plan).is_compact
    return sum(file.size * (_EXPANSION if is_compact or compression_of(file.path) else 1) for file in files)


def _archives_to_keep_whole(files: Sequence[InputFile]) -> set[str]:
    """Return the compressed tars if there are too many to keep open. Each is then one task, and is unpacked once."""
    paths = {file.archives[0].path for file in files if file.archives}
    streamed = {path for path in paths if not path.lower().endswith((".zip", ".tar"))}
    return streamed if len(streamed) > members.KEPT_OPEN else set()


def prescan_range(byte_range: ByteRange, read_plan: ReadPlan) -> tuple[ByteRange, Any]:
    """Pre-scan a byte range, and return it with the result."""
    return byte_range, reader_for(read_plan).prescan(byte_range)


def tasks_of_file(prescans: Iterable[tuple[ByteRange, Any]], read_plan: ReadPlan) -> list[list[ByteRange]]:
    """Return the tasks of one file from the pre-scans of all its byte ranges, in any order."""
    ordered = sorted(prescans, key=lambda prescan: prescan[0].start)
    return [[byte_range] for byte_range in reader_for(read_plan).resolve_ranges(ordered)]


def tasks_in_order(read_plan: ReadPlan, tasks: ReadTasks) -> list[list[ByteRange]]:
    """Pre-scan the byte ranges in this process, and return all the tasks in source order."""
    ordered = list(tasks.whole)
    for _, ranges in groupby(tasks.ranges, key=lambda byte_range: byte_range.file.index):
        ordered += tasks_of_file([prescan_range(byte_range, read_plan) for byte_range in ranges], read_plan)
    return sorted(ordered, key=task_key)


def task_key(task: list[ByteRange]) -> tuple[int, int]:
    """Return the key that sorts tasks into source order."""
    return task[0].file.index, task[0].start
