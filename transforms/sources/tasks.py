"""A source's files are divided into tasks of about equal size, each of which one worker reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from recordmill.transforms.sources.parts import InputFile, Part
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.source import reader_for
from recordmill.transforms.storage import storage
from recordmill.transforms.storage.archives import members
from recordmill.transforms.storage.streams import compression_of

TASK_BYTES = (1 << 20, 32 << 20)
"""The least and the most input for one task. Between them, the input is divided into `_TASKS`."""
_TASKS = 48
_MOST_STRIPES = 8
_FILE_OVERHEAD = 4 << 10
_EXPANSION = 5
"""What a compressed or columnar file is taken to grow by."""


@dataclass(frozen=True)
class ReadTasks:
    whole: tuple[list[Part], ...] = ()
    """Tasks of whole files, small ones packed together."""
    ranges: tuple[Part, ...] = ()
    """The byte ranges of the large files. They become tasks once a survey has found where their rows begin."""
    limit: int | None = None
    """The most rows to read. With a limit there is a single task."""


def plan_tasks(
    read_plan: ReadPlan, files: Sequence[InputFile], limit: int | None = None, *, coarse: bool = False
) -> ReadTasks:
    """Return the tasks that read the files. With `coarse`, little input is cut into fewer."""
    if not files:
        return ReadTasks(limit=limit)
    if limit is not None:
        return ReadTasks(([Part(file) for file in files],), (), limit)
    # A task's fixed cost grows with the number of columns, and the enlargement only with its root.
    least, most = TASK_BYTES[0] * max(read_plan.enlargement**2, 4 if coarse else 1), TASK_BYTES[1]
    total = sum(file.size + _FILE_OVERHEAD for file in files)
    target = min(max(total * read_plan.enlargement // _TASKS, least), most)
    reader = reader_for(read_plan)
    whole: list[list[Part]] = []
    ranges: list[Part] = []
    room = 0
    streamed = _archives_to_keep_whole(files)
    for file in files:
        if streamed and file.archives[0].path in streamed:
            if not whole or whole[-1][-1].file.archives[0] != file.archives[0]:
                whole.append([])
            whole[-1].append(Part(file))
            room = 0
            continue
        is_streamed = file.encoded or members.in_zip(file.path)
        if file.size > target and not is_streamed and reader.divisible(file):
            count = -(-file.size // target)
            ranges += [Part(file, *cut) for cut in pairwise(file.size * index // count for index in range(count + 1))]
            room = 0
            continue
        if file.size >= room:
            whole.append([])
            room = target
        whole[-1].append(Part(file))
        room -= file.size + _FILE_OVERHEAD
    return ReadTasks(tuple(whole), tuple(ranges))


def in_stripes(tasks: Sequence[list[Part]], read_plans: Sequence[ReadPlan], workers: int) -> list[list[Part]]:
    """Divide among several workers each file that is more than one worker's share, but cannot be cut at a byte."""
    total, striped = sum(part.size for task in tasks for part in task), []
    for task in tasks:
        file = task[0].file
        stripes = min(round(workers * file.size / max(total, 1)), _MOST_STRIPES)
        is_large = len(task) == 1 and file.size > TASK_BYTES[0] and not storage.is_remote(file.path)
        if is_large and stripes > 1 and reader_for(read_plans[file.source]).takes_stripes(file):
            striped += [[Part(file, stripe=stripe, stripes=stripes)] for stripe in range(stripes)]
        else:
            striped.append(task)
    return striped


def expected_bytes(read_plan: ReadPlan, files: Sequence[InputFile]) -> int:
    """Return about how much memory all the rows of some files take."""
    packed = read_plan.options.format in ("parquet", "npz")
    return sum(file.size * (_EXPANSION if packed or compression_of(file.path) else 1) for file in files)


def _archives_to_keep_whole(files: Sequence[InputFile]) -> set[str]:
    """Return the compressed tars, if they are too many to stay open. Each is then one task, so it is streamed once."""
    paths = {file.archives[0].path for file in files if file.archives}
    streamed = {path for path in paths if not path.lower().endswith((".zip", ".tar"))}
    return streamed if len(streamed) > members.KEPT_OPEN else set()


def survey_range(part: Part, read_plan: ReadPlan) -> tuple[Part, Any]:
    return part, reader_for(read_plan).survey(part)


def tasks_of_file(surveys: Iterable[tuple[Part, Any]], read_plan: ReadPlan) -> list[list[Part]]:
    """Return the tasks of one file from the surveys of all its ranges, which may come in any order."""
    ordered = sorted(surveys, key=lambda survey: survey[0].start)
    return [[part] for part in reader_for(read_plan).settle(ordered)]


def tasks_in_order(read_plan: ReadPlan, tasks: ReadTasks) -> list[list[Part]]:
    """Survey the ranges in this process, and return all the tasks in source order."""
    ordered = list(tasks.whole)
    for _, ranges in groupby(tasks.ranges, key=lambda part: part.file.index):
        ordered += tasks_of_file([survey_range(part, read_plan) for part in ranges], read_plan)
    return sorted(ordered, key=task_key)


def task_key(task: list[Part]) -> tuple[int, int]:
    return task[0].file.index, task[0].start
