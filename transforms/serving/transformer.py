"""Computing, for new rows, the values that a version's build would have stored."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, error_location, unknown
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import ENCODE, READ, Count, Stage
from recordmill.transforms.kernels.arrays import BINARY, Indices
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.plan.stored import NOT_KEPT, StoredRecipe
from recordmill.transforms.records.decode.batches import arrow_schema, to_batch
from recordmill.transforms.records.decode.frames import Frames
from recordmill.transforms.records.encode.batches import encode_rows
from recordmill.transforms.records.encode.features import conform
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.serving.rows import GivenRows, InputColumn, RejectedRow, read_rows
from recordmill.transforms.serving.selection import select_steps
from recordmill.transforms.sources.registry import reader_class
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import Context, PlannedStep
from recordmill.transforms.steps.base.running import apply_steps
from recordmill.transforms.text.vocabulary import Vocabulary

Served: TypeAlias = pa.Table | pa.Array
"""The features of some rows, or their serialized records."""
_FRAME_HEAD, _FRAME_TAIL = 12, 4


class Transformer:
    """The steps and artifacts that compute some features. It never changes, so threads may share it.

    Args:
        recipe: The version's recipe.
        manifest: The version's manifest.
        features: The names of the features to compute.
        given: The columns of the caller's rows.
        trusted: Whether the dataset's own Python code may run.
    """

    def __init__(
        self, recipe: StoredRecipe, manifest: Manifest, features: Sequence[str], given: Collection[str], trusted: bool
    ) -> None:
        self._manifest, self._features = manifest, list(features)
        selection, types = select_steps(recipe, features, given, trusted=trusted), recipe.declared_types
        self._steps = selection.steps
        self._columns = [InputColumn(recipe, name, given) for name in sorted(selection.required | selection.offered)]
        if recipe.fitted.columns is None and not reader_class(recipe.spec.main_source.format).untyped:
            _warn_of_unknown_types(self._steps, recipe.graph, selection.required - types.keys())
        self._artifacts = {
            name: _load_artifact(recipe, name, manifest.release) for step in self._steps for name in step.artifacts
        }
        spec = recipe.spec
        context = {name: feature for name, feature in spec.features.items() if name in features}
        lists = spec.feature_lists and {name: each for name, each in spec.feature_lists.items() if name in features}
        self._spec = spec.model_copy(update={"features": context, "feature_lists": lists})
        self._needs_decoding = any(each.packed or len(each.shape) > 1 for each in self._spec.all_features.values())
        self.schema = arrow_schema(manifest, self._features)

    def columns(self, rows: GivenRows) -> pa.Table:
        """Return the features as the loaders would read them."""
        batches = [
            self._encode_and_decode(batch) if self._needs_decoding else self._conform(batch)
            for batch in self._run(rows)
        ]
        return pa.Table.from_batches(batches, self.schema)

    def records(self, rows: GivenRows) -> pa.Array:
        """Return each row's serialized record."""
        pieces = [self._payloads(batch).to_array(BINARY) for batch in self._run(rows)]
        return pa.concat_arrays(pieces) if pieces else pa.array([], BINARY)

    def _run(self, rows: GivenRows) -> list[Batch]:
        if not len(rows):
            return []
        counter = _StrictCounter()
        batch, row_errors = read_rows(self._columns, rows)
        counter.reject_to_mask(READ, batch, row_errors)
        batches = [
            each
            for each in apply_steps(self._steps, [batch], Context(counter, self._artifacts, has_statistics=False))
            if len(each)
        ]
        counts = np.bincount(
            np.concatenate([batch.position[:0], *(each.position for each in batches)]), None, len(rows)
        )
        for index in np.flatnonzero(counts != 1)[:1].tolist():
            raise RejectedRow(index, f"a python step makes {counts[index]} rows of it, and not one")
        return [piece for each in batches for piece in each.unshare_in_slices(each.columns)]

    def _conform(self, batch: Batch) -> pa.RecordBatch:
        spec, arrays = self._spec, []
        for name in self._features:
            is_feature_list = name not in spec.features
            feature = (spec.feature_lists or {})[name] if is_feature_list else spec.features[name]
            with error_location(*spec.location_of(name)):
                column = batch.column(feature.from_ or name)
                conformed, row_errors = conform(column, feature, is_feature_list=is_feature_list, decimal=spec.decimal)
            if row_errors:
                _StrictCounter().reject_to_mask(
                    ENCODE, batch, [row_error.with_subject(name) for row_error in row_errors]
                )
            arrays.append(conformed.array)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _payloads(self, batch: Batch) -> Spans:
        [records] = encode_rows(batch, self._spec, _StrictCounter())
        framed = Spans.of(records.framed)
        return Spans(framed.data, framed.starts + _FRAME_HEAD, framed.ends - _FRAME_TAIL)

    def _encode_and_decode(self, batch: Batch) -> pa.RecordBatch:
        payloads = self._payloads(batch)
        return to_batch(Frames(payloads, payloads.starts, 0), self._manifest, self._features, "the records")


def serve_by_source(sources: list[str], rows: GivenRows, serve: Callable[[str, GivenRows], Served]) -> Served:
    """Call `serve` with each source's name and the rows whose `_source` it is. Return the results in row order."""
    names, results, order = _source_names(sources, rows), [], []
    for source in sources:
        chosen = [index for index, name in enumerate(names) if name == source]
        if not chosen:
            continue
        own = rows.take(chosen) if isinstance(rows, pa.Table) else [rows[index] for index in chosen]
        try:
            results.append(serve(source, own))
        except RejectedRow as error:
            raise RejectedRow(chosen[error.index], error.problem) from None
        order += chosen
    if len(results) == 1:
        return results[0]
    together = pa.concat_tables(results) if isinstance(results[0], pa.Table) else pa.concat_arrays(results)
    return together.take(np.argsort(order))


def _source_names(sources: list[str], rows: GivenRows) -> list[object]:
    if not isinstance(rows, pa.Table):
        names = [row.get(SOURCE_COLUMN) for row in rows]
    else:
        names = rows[SOURCE_COLUMN].to_pylist() if SOURCE_COLUMN in rows.column_names else [None] * len(rows)
    if len(sources) == 1:
        return [sources[0]] * len(names)
    for index, name in enumerate(names):
        if name is None:
            raise InputError(
                f"the dataset has several sources, so each row needs {SOURCE_COLUMN}, which says whose columns and "
                f"steps it has: one of {', '.join(sources)}"
            )
        if name not in sources:
            raise RejectedRow(index, unknown("source", str(name), sources))
    return names


class _StrictCounter(RowCounter):
    """A counter that raises `RejectedRow` for the first reject."""

    def count(self, stage: Stage, what: Count, rows: int) -> None:
        """Count nothing, since nobody reads the counts."""

    def reject_rows(self, stage: Stage, batch: Batch, rows: Indices, row_error: RowError) -> None:
        row = int(rows[0])
        raise RejectedRow(int(batch.position[row]), f"{row_error.describe(row)} [{row_error.reason.value}]")


def _warn_of_unknown_types(steps: Sequence[PlannedStep], graph: ColumnGraph, undeclared: Collection[str]) -> None:
    making_ids = {node.step.stage for node in graph.nodes if node.made(Origin.IDS)}
    read = {name for step in steps if step.stage not in making_ids for use in step.reads for name in use.names}
    if names := sorted(read.intersection(undeclared)):
        warnings.warn(
            f"release 0.1.0 did not keep the types of {', '.join(names)}, so they are taken as they are given; "
            "give 3.0 for 3 where the source had floats, or build the dataset again",
            stacklevel=6,
        )


def _load_artifact(recipe: StoredRecipe, name: str, release: str) -> object:
    artifact = recipe.artifact(name)
    if isinstance(artifact, Vocabulary):
        return artifact.as_built_by(release)
    if artifact is not NOT_KEPT:
        return artifact
    warnings.warn(f"release 0.1.0 did not keep {name}, so other files are not checked against it", stacklevel=5)
    return None
