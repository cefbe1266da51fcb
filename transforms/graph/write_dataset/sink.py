"""`WriteDataset`, the end of a user's own Beam pipeline."""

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
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.exchange.spool import Block, Spool
from recordmill.transforms.graph.convert import Convert
from recordmill.transforms.graph.counting import Accounted, Books, Bulk
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.graph.specs import SpecLike, explained, read_document, with_table_source
from recordmill.transforms.graph.write_dataset.numbering import common_schema, count_rows, keyed_by_content, numbered
from recordmill.transforms.graph.write_dataset.tables import is_frame, table_of_dicts, table_of_frame
from recordmill.transforms.plan.inputs import fingerprint, list_inputs
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import ReadPlan, Rows
from recordmill.transforms.read.source import stage_of, to_batch
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.storage import storage

_FILE = InputFile("PCollection", 0, "", 0, "PCollection")
"""Stands for the rows in rejects and in the manifest."""
_BATCH_ROWS = (16, 16384)
_BATCH_BYTES = 4 << 20


class WriteDataset(beam.PTransform):
    """Rows to a collection of one element: the folder of the version that they are published as.

    An element is a row (a dict, a named tuple or a `beam.Row`) or many (an Arrow batch or table, or a DataFrame).
    The records are in an order that follows from the rows' content, so their bytes do not depend on the runner.

    Args:
        spec: The path of a YAML spec, the same as a dict, or a `Spec`. It needs no `source`; of one that it has,
            only `types`, `lists`, `decimal` and `date_format` count.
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
            inputs = list_inputs(spec, [_FILE])
        with explained(spec, inputs.names):
            self._plan = make_plan(
                spec, inputs, read_plan=ReadPlan(spec.source, limits=spec.limits, types=spec.source.types)
            )

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not elements.is_bounded:
            raise SpecError("WriteDataset publishes one finished version, so it needs a bounded PCollection")
        plan, destination = self._plan, versions.Destination.new(self._output, force=self._force)
        local = isinstance(elements.pipeline.runner, FnApiRunner) and not storage.is_remote(self._output)
        spool = Spool(storage.join(destination.folder, versions.WORK) if local else None)
        if not elements.windowing.is_default():
            elements |= beam.WindowInto(GlobalWindows())
        return (
            elements
            | "Number" >> _Number(spool, destination.folder)
            | Convert(plan, destination, fingerprint(plan.spec, plan.inputs, None), spool, _ReadBlocks)
        )


@dataclass(eq=False)
class _Number(beam.PTransform):
    """The user's elements to (position of the first row, `Block`), all with the same columns."""

    spool: Spool
    folder: str

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        tables = elements | "Batch" >> beam.ParDo(_KeyTables(self.folder))
        tables.element_type = Bulk
        schema = tables | "Schemas" >> beam.Map(_schema_of) | "Schema" >> beam.CombineGlobally(common_schema)
        outputs = tables | Exchange(self.spool)
        counts = outputs | "Count" >> beam.Map(count_rows)
        sides = beam.pvalue.AsList(counts), beam.pvalue.AsSingleton(schema)
        return outputs | "Sort" >> beam.FlatMap(_blocks, *sides, self.spool)


class _KeyTables(beam.DoFn):
    """Gathers single rows, as many at a time as the last ones suggest will fill a batch."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def start_bundle(self) -> None:
        self._rows: list[Mapping[str, Any]] = []
        self._most = _BATCH_ROWS[0]

    def process(self, element: Any) -> Any:
        if not isinstance(element, dict | Mapping):
            if is_frame(element):
                return self._keyed(table_of_frame(element))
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
        table, self._rows = table_of_dicts(self._rows), []
        self._most = min(len(table) * _BATCH_BYTES // (table.nbytes + 1) + 1, 4 * self._most, _BATCH_ROWS[1])
        return self._keyed(table)

    def _keyed(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        leases.keep_alive(self.folder)  # Or `prune` would take a build with a slow upstream for abandoned.
        return keyed_by_content(table)


def _schema_of(element: Any) -> Any:
    return element[1].schema


def _blocks(element: Any, counts: list[tuple[int, int]], schema: Any, spool: Spool) -> Iterator[Any]:
    for batch in numbered(element, counts, schema):
        yield int(batch.position[0]), spool.put(pa.table(batch.columns))


@dataclass(eq=False)
class _ReadBlocks(beam.PTransform):
    read_plan: ReadPlan
    books: Books

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return self.books.run(blocks, _Read(self.read_plan)).main


class _Read(Accounted):
    def __init__(self, read_plan: ReadPlan) -> None:
        self.read_plan = read_plan

    def work(self, element: tuple[int, Block], counter: RowCounter) -> Iterator[Batch]:
        first, table = element[0], element[1].load()
        for key in ("types", "lists"):
            for name in getattr(self.read_plan.options, key):
                ColumnUse.column(name, "source", key, name).check(table.column_names)
        rows = Rows(dict(zip(table.column_names, table.columns, strict=True)), first + np.arange(len(table)))
        batch, faults = to_batch(rows, self.read_plan, [_FILE])
        stage = stage_of(self.read_plan)
        counter.count(stage, "in", len(batch))
        batch = counter.reject(stage, batch, faults)
        counter.count(stage, "out", len(batch))
        yield batch
