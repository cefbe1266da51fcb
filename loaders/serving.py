"""`Dataset.transform`: accepts rows in several forms, runs the version's steps, and returns the same form."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from recordmill.loaders.batches import to_frame
from recordmill.loaders.options import Names, check_names
from recordmill.schemas.base import as_list
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.records.decode.batches import arrow_schema
from recordmill.transforms.serving.rows import GivenRows, column_names
from recordmill.transforms.serving.transformer import Served, Transformer, serve_by_source
from recordmill.transforms.text.chat.messages import attach_chat_json, chat_columns


class Server:
    """A version's stored recipe, with a cache of transformers for recent combinations of options and input columns."""

    def __init__(self, folder: str, manifest: Manifest) -> None:
        self._manifest, self._recipe = manifest, StoredRecipe(folder, os.getcwd(), manifest.release)
        self._chats = chat_columns(self._recipe.spec)
        self._transformer = functools.lru_cache(maxsize=128)(self._make_transformer)

    def transform(self, rows: Any, features: Names | None, without: Names, serialized: bool, trusted: bool) -> Any:
        given = _normalize_rows(rows, self._chats)
        wanted = None if features is None else tuple(as_list(features))

        def serve(source: str | None, source_rows: GivenRows) -> Served:
            transformer = self._transformer(source, wanted, tuple(as_list(without)), column_names(source_rows), trusted)
            return transformer.records(source_rows) if serialized else transformer.columns(source_rows)

        try:
            if len(given):
                sources = self._recipe.spec.sources
                result = serve_by_source(list(sources), given, serve) if sources else serve(None, given)
            else:
                result = self._empty_result(self._names(wanted, tuple(as_list(without))), serialized)
        except SpecError as error:
            raise SpecError(
                self._recipe.spec.origin.describe(error.at, str(error)) if error.at else str(error)
            ) from None
        if isinstance(rows, Mapping):
            return result.to_pylist()[0]
        if serialized or not isinstance(given, pa.Table):
            return result.to_pylist()
        return to_frame(result, self._manifest).set_axis(rows.index) if _is_frame(rows) else result

    def _names(self, features: tuple[str, ...] | None, without: tuple[str, ...]) -> list[str]:
        """Return the features to compute."""
        known = self._manifest.all_features
        check_names("feature", [*(features or ()), *without], known)
        names = [name for name in dict.fromkeys(known if features is None else features) if name not in without]
        if not names:
            raise SpecError("no feature is left to give")
        return names

    def _make_transformer(
        self,
        source: str | None,
        features: tuple[str, ...] | None,
        without: tuple[str, ...],
        given: frozenset[str],
        trusted: bool,
    ) -> Transformer:
        recipe = self._recipe if source is None else self._recipe.of_source(source)
        return Transformer(recipe, self._manifest, self._names(features, without), given, trusted)

    def _empty_result(self, names: list[str], serialized: bool) -> pa.Array | pa.Table:
        return pa.array([], pa.binary()) if serialized else arrow_schema(self._manifest, names).empty_table()


def _is_frame(rows: Any) -> bool:
    return "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame)


def _normalize_rows(rows: Any, chats: frozenset[str]) -> GivenRows:
    """Convert the caller's rows to a list of dicts or an Arrow table. `chats` names the columns that hold chats."""
    if isinstance(rows, Mapping):
        return [rows]
    if _is_frame(rows):
        for position, (name, column) in enumerate(rows.items() if chats else ()):
            if (values := attach_chat_json(name, column, chats)) is not column:
                rows = rows.copy(deep=False)
                rows.isetitem(position, type(column)(values, column.index, object))
        try:
            return pa.Table.from_pandas(rows, preserve_index=any(rows.index.names))
        except (pa.ArrowException, ValueError) as error:
            raise InputError(f"the DataFrame cannot be read: {error.args[0]}") from None
    if hasattr(rows, "__arrow_c_stream__"):
        return pa.table(rows)
    given = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | bytes) else [rows]
    if not all(isinstance(row, Mapping) for row in given):
        raise SpecError("`transform` takes a dict, a list of dicts, a DataFrame or an Arrow table")
    return given
