"""The `python` step."""

import time
from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import CheckError, Location, SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, canonical, is_list, take
from recordmill.transforms.kernels.hashing import hash_values
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.fingerprints import key_fingerprints
from recordmill.transforms.runtime.offload import MIN_OFFLOAD_BYTES, offload
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowEffect, RowStep, Slow, changed
from recordmill.transforms.steps.python.function import ROW, UserFunction, apply_function
from recordmill.transforms.storage import storage


class Python(RowStep[str]):
    """Call the user's function. Each resulting row inherits its parent's position, split and hidden columns."""

    effect = RowEffect.MORE
    slow = Slow(rows_per_task=16384, preview_rows=4096)
    function: UserFunction

    def __init__(self, options: str, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self._folder = spec.origin.folder

    def open_files(self) -> Self:
        file, _, name = self.options.rpartition(":")
        path = storage.resolve(self._folder, file)
        if storage.info(path) is None:
            raise SpecError(f"there is no file {file} (looked for {path})")
        try:
            function = UserFunction(file, path, storage.read_bytes(path), name)
        except OSError as error:
            raise SpecError(f"cannot read {file}: {error.strerror or error}") from None
        function.load()
        return changed(self, function=function, code=function.source)

    def for_serving(self, code_path: str | None) -> Self:
        assert code_path is not None
        file, _, name = self.options.rpartition(":")
        function = UserFunction(file, code_path, storage.read_bytes(code_path), name)
        function.load()
        return changed(self, function=function)

    def bind(self, scope: Scope) -> None:
        scope.call_function()

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        if ROW in batch.columns:
            raise SpecError(f"a python step needs the name {ROW!r} for itself; give that column another name")
        if len(batch):
            for piece in batch.slices(batch.row_sizes()):
                yield from self._to_batches(piece, self._call(piece, context), context)

    def _call(self, batch: Batch, context: StepContext) -> pa.Table:
        # A slice would be pickled with all of the array that it is cut from.
        columns = {name: pa.concat_arrays([c]).cast(_to_small_type(c.type)) for name, c in batch.columns.items()}
        arguments, started = pa.record_batch({**columns, ROW: np.arange(len(batch))}), time.monotonic()
        # A function that was slow on the last batch goes to a helper process, however small its input.
        size = arguments.nbytes + int((context.state or 0) * MIN_OFFLOAD_BYTES)
        result = offload(apply_function, self.function, arguments, size=size)
        context.state = time.monotonic() - started
        return result

    def _to_batches(self, batch: Batch, result: pa.Table, context: StepContext) -> Iterator[Batch]:
        """Count the dropped and added rows, and yield the function's result in the order of its parent rows."""
        parents = result[ROW].to_numpy().astype(np.int64) if len(result) else np.zeros(0, np.int64)
        counts = np.bincount(parents, minlength=len(batch))
        context.count(Count.FILTERED, (counts == 0).sum())
        context.count(Count.ADDED, (counts[counts > 0] - 1).sum())
        if not len(result):
            return
        columns = {name: canonical(result[name]) for name in result.column_names if name != ROW}
        if (np.diff(parents) < 0).any():
            order = np.argsort(parents, kind="stable")
            parents, columns = parents[order], {name: take(column, order) for name, column in columns.items()}
        self._check_split_columns(batch, parents, columns, context)
        children = FanOut(batch, counts, ()).children(parents, np.arange(len(parents)) - parents.searchsorted(parents))
        children = children.with_columns(columns).select(context.keep)
        yield from children.slices(children.row_sizes())

    def _check_split_columns(
        self, batch: Batch, parents: Indices, columns: dict[str, pa.Array], context: StepContext
    ) -> None:
        """Stop if the function has changed a column that decided the splits, which the planner cannot foresee."""
        for name in sorted(batch.columns.keys() & columns.keys() & set(context.planned.split_columns)):
            before, after = take(batch.columns[name], parents), columns[name]
            if (
                not before.equals(after)
                and (hash_values(key_fingerprints(before)) != hash_values(key_fingerprints(after))).any()
            ):
                raise CheckError(
                    f"{self.stage.name} changes {name!r} after the splits were decided from it, so one of its new "
                    f"values could be in several splits; to split by the new values, add "
                    f"`- derive: {{{name}: {name}}}` after that step"
                )


def _to_small_type(kind: pa.DataType) -> pa.DataType:
    """Return the type as `pyarrow.array` would infer it, since several Arrow functions refuse the large types."""
    if is_list(kind):
        return pa.list_(_to_small_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _to_small_type(field.type)) for field in kind])
    return {STRING: pa.string(), BINARY: pa.binary()}.get(kind, kind)
