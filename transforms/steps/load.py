"""The `load` step."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps
from recordmill.schemas.base import listed
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    Indices,
    is_list,
    items_of,
    list_array,
    text_array,
    valid_of,
)
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.media import arrays
from recordmill.transforms.media.fetching import Fetcher
from recordmill.transforms.media.unusable import Unusable
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import BATCH_BYTES, Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.steps.step import Context, Lineage, Step
from recordmill.transforms.storage import storage

_TYPES = {"bytes": BINARY, "image": BINARY, "audio": pa.large_list(pa.float32()), "npy": pa.null()}
_EXTRAS = {"image": ["images"], "audio": ["audio"]}

_Outcome: TypeAlias = pa.Array | Unusable | None
"""For one name: an array of one row, or why there is none, or None where the name is null."""


class _First(NamedTuple):
    """The first readable file in source order. The others must share its sample rate, or its dimensions and type."""

    place: tuple[int, ...]
    name: str
    form: Any


class Load(Step):
    """A name gives its file's value, and a list of names a list of values. A row with an unusable file is rejected."""

    only_rejects = True

    def __init__(self, options: steps.Load, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.wants = [ColumnUse.column(options.from_, *at, "from")]
        self.writes = [options.to]
        self.typed = options.as_ != "npy"
        self.surveys = options.as_ == "npy" or (options.as_ == "audio" and not options.sample_rate)
        # The tasks of a `files` source are already even in bytes.
        even = _loads_the_source(options, spec) and not self.surveys
        self.spread_rows = None if even else 256
        paths = spec.source.path.values() if isinstance(spec.source.path, dict) else [spec.source.path]
        spelled = tuple(pattern for patterns in paths for pattern in listed(patterns))
        self.fetcher = Fetcher(_root(options, at, spec), spec.limits.max_record_size, spelled)

    def extras(self) -> list[str]:
        return _EXTRAS.get(self.options.as_, [])

    def trace(self, columns: dict[str, Lineage]) -> None:
        columns[self.options.to] = Lineage(derived=True, image=self.options.as_ == "image")

    def survey(self, batch: Batch) -> list[Any]:
        """The batch's first readable file, if it has one."""
        offsets, names = self._names(batch)
        for row in sort_order(batch.position, *batch.fan).tolist():
            for name in filter(None, names[offsets[row] : offsets[row + 1]]):
                try:
                    form = self._decode(self.fetcher.read(name))[1]
                except Unusable:
                    continue
                return [_First(tuple(int(index[row]) for index in (batch.position, *batch.fan)), name, form)]
        return []

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        offsets, names = self._names(batch)
        if not len(batch):
            yield self._finish(batch, [], context)
            return
        if self.surveys and context.broadcast.get(self.label) is None:  # Without Beam, the batches come in order.
            context.broadcast[self.label] = min(self.survey(batch), default=None)
        outcomes = self._outcomes(names, context.broadcast.get(self.label))
        held: list[_Outcome] = []
        start = size = 0
        bounds = [*np.flatnonzero(np.diff(batch.position, prepend=-1)).tolist(), len(batch)]
        for first, stop in pairwise(bounds):
            more = [next(outcomes) for _ in range(offsets[stop] - offsets[first])]
            held += more
            size += sum(value.nbytes for value in more if isinstance(value, pa.Array))
            if size >= BATCH_BYTES or stop == len(batch):
                yield self._finish(batch.take(slice(start, stop)), held, context)
                held, start, size = [], stop, 0

    def _names(self, batch: Batch) -> tuple[Indices, list[str | None]]:
        """The names of all the rows, and where each row's begin. An empty cell is a missing name."""
        column = batch.column(self.options.from_)
        offsets, names = np.arange(len(batch) + 1), column
        while is_list(names.type):
            inner, names = items_of(names)
            offsets = inner[offsets]
        if names.type not in (STRING, BINARY, pa.null()):
            raise SpecError(
                f"{self.options.from_!r} holds {describe_type(column.type)}, not file names; derive the name first"
            )
        return offsets, [os.fsdecode(name) if name else None for name in names.to_pylist()]

    def _outcomes(self, names: list[str | None], first: _First | None) -> Iterator[_Outcome]:
        """A file that is named several times is read once, and kept until its last use."""
        last = {name: index for index, name in enumerate(names)}
        reads = self.fetcher.read_ahead(name for name in last if name is not None)
        kept: dict[str | None, _Outcome] = {}
        for index, name in enumerate(names):
            if name not in kept:
                kept[name] = None if name is None else self._load(name, next(reads), first)
            yield kept.pop(name) if last[name] == index else kept[name]

    def _load(self, name: str, read: Future[bytes], first: _First | None) -> _Outcome:
        try:
            value, form = self._decode(read.result())
            if isinstance(value, bytes):
                return text_array(np.array([0, len(value)]), np.frombuffer(value, np.uint8), BINARY)
            if first and self.options.as_ == "npy":
                value = arrays.in_form(value, first.form, f"the first file ({first.name!r})")
            elif first and form != first.form:
                raise Unusable(
                    f"is at {form} Hz, but the first file ({first.name!r}) is at {first.form} Hz; "
                    "set `sample_rate` to resample",
                    Reason.SAMPLE_RATE,
                )
            return arrays.as_row(value)
        except Unusable as error:
            return Unusable(f"{name!r} {error}", error.reason)

    def _decode(self, content: bytes) -> tuple[Any, Any]:
        """A file's value, as bytes or a NumPy array, and its form."""
        options, limit = self.options, self.fetcher.limit
        if options.as_ == "image":
            from recordmill.transforms.media.images import to_jpeg

            return to_jpeg(content, options.resize, limit), None
        if options.as_ == "audio":
            from recordmill.transforms.media.audio import to_samples

            return to_samples(content, options.sample_rate, limit)
        if options.as_ == "npy":
            array = arrays.read_array(content, limit)
            return array, arrays.form_of(array)
        return content, None

    def _finish(self, batch: Batch, outcomes: list[_Outcome], context: Context) -> Batch:
        kind = next((value.type for value in outcomes if isinstance(value, pa.Array)), _TYPES[self.options.as_])
        null = pa.nulls(1, kind)
        values = pa.concat_arrays([null[:0], *(value if isinstance(value, pa.Array) else null for value in outcomes)])
        faults = [
            Fault(np.array([index]), outcome.reason, lambda index: str(outcomes[index]))
            for index, outcome in enumerate(outcomes)
            if isinstance(outcome, Unusable)
        ]
        values, faults = _nested_like(batch.column(self.options.from_), values, faults)
        sound = context.counter.screen(self.label, batch, faults)
        return batch.with_columns({self.options.to: values}).select(self.keep).filter(sound)


def _nested_like(names: pa.Array, values: pa.Array, faults: list[Fault]) -> tuple[pa.Array, list[Fault]]:
    if not is_list(names.type):
        return values, faults
    offsets, items = items_of(names)
    values, faults = _nested_like(items, values, faults)
    return list_array(offsets, values, valid_of(names)), [fault.of_lists(offsets) for fault in faults]


def _loads_the_source(options: steps.Load, spec: Spec) -> bool:
    return spec.source.format == "files" and options.from_ == "path"


def _root(options: steps.Load, at: Location, spec: Spec) -> str:
    origin = spec.origin
    if options.root is None:
        folder = origin.input_folder if _loads_the_source(options, spec) else None
        return storage.resolve(os.getcwd(), folder or origin.folder)
    root = storage.resolve(origin.folder, options.root)
    if not storage.is_remote(root) and not os.path.isdir(root):
        raise SpecError(f"there is no folder {root}", (*at, "root"))
    return root
