"""`WriteDataset` is the end of a user's own Beam pipeline."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.accounting.stages import transfer
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.exchange.spool import Block, Spool
from recordmill.transforms.graph.convert import Convert, side_outputs_of
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.elements import Bulk
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.graph.specs import SpecLike, explained, read_document, with_table_source
from recordmill.transforms.graph.write_dataset.numbering import common_schema, count_rows, keyed_by_content, numbered
from recordmill.transforms.graph.write_dataset.tables import is_frame, table_of_dicts, table_of_frame
from recordmill.transforms.plan.inputs import fingerprint, list_inputs
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import ReadPlan, Rows
from recordmill.transforms.read.source import count_and_type
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.step import Branch
from recordmill.transforms.storage import storage
from recordmill.transforms.text.chat.held import chat_columns

_FILE = InputFile("PCollection", 0, "", 0, "PCollection")
"""Stands for the rows in rejects and in the manifest."""
_BATCH_ROWS = (16, 16384)
_BATCH_BYTES = 4 << 20
_NUMBERING = transfer("the exchange that numbers the rows")


class WriteDataset(beam.PTransform):
    """Takes rows, and gives a collection of one element: the folder of the version that they are published as.

    An element is a row (a dict, a named tuple or a `beam.Row`) or many (an Arrow batch or table, or a DataFrame).
    The records are in an order that follows from the rows' content, so their bytes do not depend on the runner.

    Args:
        spec: The path of a YAML spec, the same as a dict, or a `Spec`. It needs no `source`; of one that it has,
            only `types`, `lists`, `missing`, `decimal` and `date_format` count.
        output: The dataset's folder.
        force: Publish even after a rollback.

    Raises:
        SpecError: The spec is wrong. Mistakes in the names of columns show only once the pipeline runs.
    """

    def __init__(self, spec: SpecLike, output: str | os.PathLike[str], *, force: bool = False) -> None:
        super().__init__()
        self._force = force
        self._output = storage.resolve(os.getcwd(), os.fspath(output))
        spec = with_table_source(*read_document(spec), _FILE.name)
        with explained(spec):
            if spec.output.incremental:
                raise SpecError("a PCollection has no files to make parts of", ("output", "incremental"))
            inputs = list_inputs(spec, [_FILE], self._output)
        with explained(spec, inputs.names):
            self._plan = make_plan(
                spec, inputs, read_plan=ReadPlan(spec.source, limits=spec.limits, types=spec.main_source.types)
            )

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not elements.is_bounded:
            raise SpecError("WriteDataset publishes one finished version, so it needs a bounded PCollection")
        destination = versions.Destination.new(self._output, force=self._force)
        plan = self._plan.following(destination)
        local = isinstance(elements.pipeline.runner, FnApiRunner) and not storage.is_remote(self._output)
        spool = Spool(storage.join(destination.folder, versions.WORK) if local else None)
        if not elements.windowing.is_default():
            elements |= beam.WindowInto(GlobalWindows())
        side_outputs = side_outputs_of(plan, destination, len(plan.passes) - 1)
        blocks = elements | "Number" >> _Number(spool, side_outputs, chat_columns(plan.spec))
        mark = fingerprint(plan.spec, plan.inputs, None)
        return blocks | Convert(plan, destination, mark, spool, _ReadBlock, side_outputs.counts)


@dataclass(eq=False)
class _Number(beam.PTransform):
    """Turns the user's elements into blocks that all have the same columns, each with its first row's position."""

    spool: Spool
    side_outputs: SideOutputs
    chats: frozenset[str]

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        tables = elements | "Batch" >> beam.ParDo(_KeyTables(self.side_outputs.settings.destination.folder, self.chats))
        tables.element_type = Bulk
        schema = tables | "Schemas" >> beam.Map(_schema_of) | "Schema" >> beam.CombineGlobally(common_schema)
        outputs = tables | Exchange(_NUMBERING, self.side_outputs, self.spool)
        counts = outputs | "Count" >> beam.Map(count_rows)
        sides = beam.pvalue.AsList(counts), beam.pvalue.AsSingleton(schema)
        return self.side_outputs.run(outputs, "Sort", _NumberRows(self.spool), *sides).main


class _KeyTables(beam.DoFn):
    """Gathers single rows, as many at a time as the last ones suggest will fill a batch."""

    def __init__(self, folder: str, chats: frozenset[str]) -> None:
        self.folder, self.chats = folder, chats

    def start_bundle(self) -> None:
        self._rows: list[Mapping[str, Any]] = []
        self._most = _BATCH_ROWS[0]

    def process(self, element: Any) -> Any:
        if not isinstance(element, dict | Mapping):
            if is_frame(element):
                return self._keyed(table_of_frame(element, self.chats))
            if not hasattr(element, "_asdict"):
                raise InputError(f"WriteDataset takes dicts or Arrow batches, not {type(element).__name__}")
            element = element._asdict()
        if not element:
            raise InputError("WriteDataset got a row without any column")
        self._rows.append(element)
        return self._flush() if len(self._rows) >= self._most else None

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, self._flush())

    def _flush(self) -> Iterator[tuple[str, pa.Table]]:
        table, self._rows = table_of_dicts(self._rows, self.chats), []
        self._most = min(len(table) * _BATCH_BYTES // (table.nbytes + 1) + 1, 4 * self._most, _BATCH_ROWS[1])
        return self._keyed(table)

    def _keyed(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        leases.keep_alive(self.folder)  # Or `prune` would take a build with a slow upstream for abandoned.
        return keyed_by_content(table)


def _schema_of(element: Any) -> Any:
    return element[1].schema


class _NumberRows(CountingDoFn):
    def __init__(self, spool: Spool) -> None:
        self.spool = spool

    def work(self, element: Any, *side_inputs: Any) -> Iterator[tuple[int, Block]]:
        counts, schema = side_inputs
        first = 1 + sum(count for index, count in counts if index < element[0])
        for batch in numbered(self.buckets(element, _NUMBERING), first, schema):
            yield int(batch.position[0]), self.spool.put(pa.table(batch.columns))


class _ReadBlock(CountingDoFn):
    handles_rows = gives_bulk = True

    def __init__(self, branch: Branch) -> None:
        self.read_plan = branch.read_plan

    def work(self, element: tuple[int, Block], *_: Any) -> Iterator[Batch]:
        first, table = element[0], element[1].load()
        for key in ("types", "lists"):
            for name in getattr(self.read_plan.options, key):
                ColumnUse.column(name, "source", key, name).check(table.column_names)
        rows = Rows(dict(zip(table.column_names, table.columns, strict=True)), first + np.arange(len(table)))
        return count_and_type([rows], self.read_plan, [_FILE], self.counter)
