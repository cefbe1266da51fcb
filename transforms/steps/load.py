"""This is the `load` step."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps
from recordmill.schemas.base import listed
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import (
    BINARY,
    is_list,
    items_of,
    list_array,
    text_array,
    valid_of,
)
from recordmill.transforms.media import arrays
from recordmill.transforms.media.decoding import decode, file_names
from recordmill.transforms.media.fetching import Fetcher
from recordmill.transforms.media.unusable import Unusable
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import BATCH_BYTES, Batch
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.steps.analysis import Observation
from recordmill.transforms.steps.first_file import FindFirstFile, FirstFile
from recordmill.transforms.steps.lineage import KnownColumns, Lineage
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.storage import storage

_TYPES = {"bytes": BINARY, "image": BINARY, "audio": pa.large_list(pa.float32()), "npy": pa.null()}
_EXTRAS = {"image": ("images",), "audio": ("audio",)}

_Outcome: TypeAlias = pa.Array | Unusable | None
"""For one name: an array of one row, or why there is none, or None where the name is null."""


class Load(Step):
    """A name gives its file's value, and a list of names a list of values. A row with an unusable file is rejected."""

    preview_rows = 64

    def __init__(self, options: steps.Load, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = (ColumnUse.column(options.from_, *at, "from"),)
        self.writes = (options.to,)
        self.typed = options.as_ != "npy"
        self.extras = _EXTRAS.get(options.as_, ())
        self.needs_split_key = spec.source.format != "files"
        # The tasks of a `files` source are already even in bytes.
        self.spread_rows = None if _loads_the_source(options, spec) else 256
        paths = spec.source.path.values() if isinstance(spec.source.path, dict) else [spec.source.path]
        spelled = tuple(pattern for patterns in paths for pattern in listed(patterns))
        self.fetcher = Fetcher(_root(options, spec), spec.limits.max_record_size, spelled)
        if options.as_ == "npy" or (options.as_ == "audio" and not options.sample_rate):
            name = f"the first file of {self.stage.name}"
            self.analyses = (FindFirstFile(name, f"analyses/load-{at[1]}.json", options, self.fetcher),)
            self.observations, self.artifacts = (Observation(name, self.reads),), (name,)

    def prepared(self) -> Self:
        root = self.fetcher.root
        if self.options.root is not None and not storage.is_remote(root) and not os.path.isdir(root):
            raise SpecError(f"there is no folder {root}", (*self.at, "root"))
        return self

    def traced(self, columns: KnownColumns) -> Self:
        columns[self.options.to] = Lineage(derived=True, image=self.options.as_ == "image")
        return self

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        offsets, names = file_names(batch.column(self.options.from_), self.options)
        if not len(batch):
            yield self._finish(batch, [], context)
            return
        outcomes = self._outcomes(names, context.artifacts[self.artifacts[0]] if self.artifacts else None)
        held: list[_Outcome] = []
        start = size = 0
        for stop, count in enumerate(np.diff(offsets).tolist(), 1):
            more = [next(outcomes) for _ in range(count)]
            held += more
            size += sum(value.nbytes for value in more if isinstance(value, pa.Array))
            if size >= BATCH_BYTES or stop == len(batch):
                yield self._finish(batch.take(slice(start, stop)), held, context)
                held, start, size = [], stop, 0

    def _outcomes(self, names: list[str | None], first: FirstFile | None) -> Iterator[_Outcome]:
        """Yield each name's outcome. A file that is named several times is read once, and kept until its last use."""
        last = {name: index for index, name in enumerate(names)}
        reads = self.fetcher.read_ahead(name for name in last if name is not None)
        kept: dict[str | None, _Outcome] = {}
        for index, name in enumerate(names):
            if name not in kept:
                kept[name] = None if name is None else self._load(name, next(reads), first)
            yield kept.pop(name) if last[name] == index else kept[name]

    def _load(self, name: str, read: Future[bytes], first: FirstFile | None) -> _Outcome:
        try:
            value, form = decode(read.result(), self.options, self.fetcher.limit)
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
        sound = context.counter.screen(self.stage, batch, faults)
        return batch.with_columns({self.options.to: values}).select(self.keep).filter(sound)


def _nested_like(names: pa.Array, values: pa.Array, faults: list[Fault]) -> tuple[pa.Array, list[Fault]]:
    if not is_list(names.type):
        return values, faults
    offsets, items = items_of(names)
    values, faults = _nested_like(items, values, faults)
    return list_array(offsets, values, valid_of(names)), [fault.of_lists(offsets) for fault in faults]


def _loads_the_source(options: steps.Load, spec: Spec) -> bool:
    return spec.source.format == "files" and options.from_ == "path"


def _root(options: steps.Load, spec: Spec) -> str:
    origin = spec.origin
    if options.root is not None:
        return storage.resolve(origin.folder, options.root)
    folder = origin.input_folder if _loads_the_source(options, spec) else None
    return storage.resolve(os.getcwd(), folder or origin.folder)
