"""`WriteDataset`, the sink for a user's own Beam pipeline."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.accounting.counts import transfer_stage
from recordmill.transforms.beam.numbering import common_schema, key_by_content, number_rows
from recordmill.transforms.beam.translation import RunProgram
from recordmill.transforms.builds import PUBLISHED, Build
from recordmill.transforms.dataset import versions
from recordmill.transforms.engine.passes import pass_info
from recordmill.transforms.engine.phases import Channel, Delivery, Output, Program
from recordmill.transforms.engine.shuffle import add_shuffle
from recordmill.transforms.engine.sources import Read, SourceChannel
from recordmill.transforms.engine.tasks import CountingFlatMap, CountingTask, Shuffle
from recordmill.transforms.plan.inputs import fingerprint, list_inputs
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.plan.spec_loading import SpecLike, locate_errors, read_document, with_table_source
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.spill import Block, SpillStore
from recordmill.transforms.sources.batches import count_and_type
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.dataframes import is_frame, table_of_dicts, table_of_frame
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.reader import ReadPlan, Rows
from recordmill.transforms.steps.base.context import Branch, Context
from recordmill.transforms.storage import storage
from recordmill.transforms.text.chat.messages import chat_columns

_FILE = InputFile("PCollection", 0, "", 0, "PCollection")
"""The input file that rejects and the manifest name, since the rows have none."""
_BATCH_ROWS = (16, 16384)
_BATCH_BYTES = 4 << 20
_NUMBERING = Shuffle("Numbering", transfer_stage("the shuffle that numbers the rows"))
_ELEMENTS, _SCHEMAS, _BLOCKS = "elements", "schemas", "numbered blocks"


class WriteDataset(beam.PTransform):
    """A transform that builds a dataset from a bounded PCollection, and publishes it as a new version.

    An input element is one row (a dict, a named tuple or a `beam.Row`) or many (an Arrow batch or table, or a
    DataFrame). Records are ordered by a hash of their content, so the output is the same on every runner. The result
    is a PCollection with one element, the folder of the published version.

    Args:
        spec: A path to a YAML spec, a dict with the same keys, or a `Spec`. It needs no `source`. If it has one,
            only `types`, `lists`, `missing`, `decimal` and `date_format` are used.
        output: The dataset's folder.
        force: Publish even after a rollback.

    Raises:
        SpecError: The spec is wrong. A misspelt column name is found only once the pipeline runs.

    Example:
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        spec = {"name": "reviews", "features": {"text": "string", "stars": "int64"}}
        with beam.Pipeline(FnApiRunner()) as pipeline:
            rows = pipeline | beam.Create([{"text": "warm bread", "stars": 5}])
            rows | WriteDataset(spec, "output/reviews") | beam.Map(print)
    """

    def __init__(self, spec: SpecLike, output: str | os.PathLike[str], *, force: bool = False) -> None:
        super().__init__()
        self._force = force
        self._output = storage.resolve(os.getcwd(), os.fspath(output))
        spec = with_table_source(*read_document(spec), _FILE.name)
        with locate_errors(spec):
            if spec.output.incremental:
                raise SpecError("a PCollection has no files to make parts of", ("output", "incremental"))
            inputs = list_inputs(spec, [_FILE], self._output)
        with locate_errors(spec, inputs.names):
            self._plan = make_plan(
                spec, inputs, read_plan=ReadPlan(spec.source, limits=spec.limits, types=spec.main_source.types)
            )

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not elements.is_bounded:
            raise SpecError("WriteDataset publishes one finished version, so it needs a bounded PCollection")
        destination = versions.Destination.new(self._output, force=self._force)
        plan = self._plan.continue_from(destination)
        local = isinstance(elements.pipeline.runner, FnApiRunner) and not storage.is_remote(self._output)
        spill = SpillStore(storage.join(destination.folder, versions.WORK) if local else None)
        if not elements.windowing.is_default():
            elements |= beam.WindowInto(GlobalWindows())
        build = Build(plan, destination, fingerprint(plan.spec, plan.inputs, None), spill)
        program = build.program(partial(_add_rows, build))
        return elements | RunProgram(program, PUBLISHED, input_channel=_ELEMENTS)


def _add_rows(build: Build, program: Program) -> SourceChannel:
    """Add the phases that turn the input into blocks with one schema, each keyed by its first row's position."""
    info = pass_info(build.plan, build.environment)
    program.add("Batch rows", _KeyTables(info, chat_columns(build.plan.spec)), _ELEMENTS)
    schema = program.flat_map("Merge schemas", _merge_schemas, _SCHEMAS, Delivery.GROUPED)
    groups = add_shuffle(program, _NUMBERING, build.environment)
    sizes = program.flat_map("Count rows", _count_rows, groups, Delivery.GROUPED)
    program.add("Number rows", CountingFlatMap(info, _number_group, _BLOCKS), groups, Delivery.GROUPED, [sizes, schema])
    # A single pass reads the blocks where they are made, which saves a shuffle.
    return SourceChannel(_BLOCKS, _block_reader, Delivery.SPREAD if build.plan.passes[1:] else Delivery.AS_WRITTEN)


@dataclass
class _KeyTables(CountingTask):
    """A task that collects rows into tables, and sends them to the shuffle by a hash of their content.

    The number of rows in a table adapts to the size of the previous table's rows.
    """

    chats: frozenset[str]

    @property
    def outputs(self) -> Sequence[Channel]:
        return [*_NUMBERING.inputs, _SCHEMAS]

    def start(self, *sides: list[Any]) -> None:
        super().start(*sides)
        self._rows: list[Mapping[str, Any]] = []
        self._max_rows = _BATCH_ROWS[0]
        self._schemas: set[pa.Schema] = set()

    def process(self, element: Any) -> Iterable[Output]:
        """Buffer a single row as cheaply as possible. Only whole tables go on to `work`."""
        if not isinstance(element, dict | Mapping):
            if is_frame(element):
                return super().process(table_of_frame(element, self.chats))
            if not hasattr(element, "_asdict"):
                raise InputError(f"WriteDataset takes dicts or Arrow batches, not {type(element).__name__}")
            element = element._asdict()
        if not element:
            raise InputError("WriteDataset got a row without any column")
        self._rows.append(element)
        return self.flush() if len(self._rows) >= self._max_rows else ()

    def flush(self) -> Iterable[Output]:
        table, self._rows = table_of_dicts(self._rows, self.chats), []
        self._max_rows = min(len(table) * _BATCH_BYTES // (table.nbytes + 1) + 1, 4 * self._max_rows, _BATCH_ROWS[1])
        return super().process(table)

    def work(self, table: pa.Table) -> Iterator[Output]:
        for tag, keyed in key_by_content(table):
            if keyed.schema not in self._schemas:
                self._schemas.add(keyed.schema)
                yield _SCHEMAS, (0, keyed.schema)
            yield from self.send(_NUMBERING, tag, keyed)


def _merge_schemas(group: tuple[int, Iterable[pa.Schema]]) -> list[pa.Schema]:
    return [common_schema(dict.fromkeys(group[1]))]


def _count_rows(group: tuple[int, Iterable[Any]]) -> list[tuple[int, int]]:
    return [(group[0], sum(len(run_slice.run.block) for run_slice in group[1]))]


def _number_group(group: Any, task: CountingTask) -> Iterator[tuple[int, Block]]:
    """Give a group's sorted rows their positions, and spill them as blocks."""
    sizes, [schema] = task.sides
    first = 1 + sum(size for index, size in sizes if index < group[0])
    for batch in number_rows(task.buckets(group, _NUMBERING), first, schema):
        yield int(batch.position[0]), task.spill.put(pa.table(batch.columns))


def _block_reader(branch: Branch) -> Read:
    return partial(_read_block, branch.read_plan)


def _read_block(read_plan: ReadPlan, element: tuple[int, Block], task: CountingTask, _: Context) -> Iterator[Batch]:
    first, table = element[0], element[1].load()
    for key in ("types", "lists"):
        for name in getattr(read_plan.options, key):
            ColumnUse.column(name, "source", key, name).check(table.column_names)
    rows = Rows(dict(zip(table.column_names, table.columns, strict=True)), first + np.arange(len(table)))
    return count_and_type([rows], read_plan, [_FILE], task.counter)
