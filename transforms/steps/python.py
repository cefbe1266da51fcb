"""The `python` step."""

import copy
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import BINARY, STRING, canonical, is_list, take
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.offload import WORTH_A_PROCESS, offload
from recordmill.transforms.steps.step import Context, Lineage, Step
from recordmill.transforms.steps.user_function import ROW, FunctionFailed, UserFunction, apply_function
from recordmill.transforms.storage import storage


class Python(Step):
    """The user's function. Each row of its result takes the position, split and notes of the row that it came from."""

    opaque = True
    fans_out = True
    spread_rows = 16384

    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        file, _, name = options.rpartition(":")
        path = storage.resolve(spec.origin.folder, file)
        if storage.info(path) is None:
            raise SpecError(f"there is no file {file} (looked for {path})")
        try:
            self.function = UserFunction(file, path, storage.read_bytes(path), name)
        except OSError as error:
            raise SpecError(f"cannot read {file}: {error.strerror or error}") from None
        self.function.load()
        self.typed = False
        self._hidden: set[str] = set()
        """The columns that pass the function by."""
        self._seconds = 0.0
        """How long the last call took, since a slow function is worth a process however small its input."""

    def trace(self, columns: dict[str, Lineage]) -> None:
        columns.update({name: replace(known, untyped=False, derived=True) for name, known in columns.items()})

    def without_ids(self, names: set[str]) -> "Python":
        step = copy.copy(self)
        step._hidden = names
        return step

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if ROW in batch.columns:
            raise SpecError(f"a python step needs the name {ROW!r} for itself; give that column another name")
        for piece in batch.slices(batch.row_sizes()) if len(batch) else ():
            result = self._call(piece)
            parents = result[ROW].to_numpy().astype(np.int64) if len(result) else np.zeros(0, np.int64)
            context.counter.count(self.label, "filtered", len(piece) - len(np.unique(parents)))
            if not len(result):
                continue
            columns = {name: canonical(result[name]) for name in result.column_names if name != ROW}
            if (np.diff(parents) < 0).any():
                order = np.argsort(parents, kind="stable")
                parents, columns = parents[order], {name: take(column, order) for name, column in columns.items()}
            copies = piece.select(self._hidden).fan_out(
                parents, np.arange(len(parents)) - parents.searchsorted(parents)
            )
            copies = copies.with_columns(columns).select(self.keep)
            yield from copies.slices(copies.row_sizes())

    def _call(self, batch: Batch) -> pa.Table:
        # A slice would be pickled with all of the array that it is cut from.
        shown = batch.select(batch.columns.keys() - self._hidden).columns
        columns = {name: pa.concat_arrays([column]).cast(_ordinary(column.type)) for name, column in shown.items()}
        given, started = pa.record_batch({**columns, ROW: np.arange(len(batch))}), time.monotonic()
        size = given.nbytes + int(self._seconds * WORTH_A_PROCESS)
        try:
            result = offload(apply_function, self.function, given, size=size)
        except FunctionFailed:
            if not self._hidden:
                raise
            result = pa.table(given)  # It reads ids, so the counts ignore it. A real fault stops the main pass.
        self._seconds = time.monotonic() - started
        return result


def _ordinary(kind: pa.DataType) -> pa.DataType:
    """The type as `pyarrow.array` would infer it. Several of Arrow's functions do not mix it with its large twin."""
    if is_list(kind):
        return pa.list_(_ordinary(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _ordinary(field.type)) for field in kind])
    return {STRING: pa.string(), BINARY: pa.binary()}.get(kind, kind)
