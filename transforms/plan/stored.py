"""A published version keeps its recipe: the spec, and what the analyses found. It is read back here."""

import base64
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from recordmill.schemas.fitted import Fitted, FittedValues
from recordmill.schemas.loading import parse_stored_spec
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.lending import read_fitted
from recordmill.transforms.dataset.versions import DamagedVersion
from recordmill.transforms.read.reader import ColumnTypes
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.step import Branch, Step
from recordmill.transforms.steps.vocabularies import analysis_name, ready_vocabulary
from recordmill.transforms.storage import storage

NOT_KEPT = object()
"""This stands for an artifact that the version's release did not keep."""


class StoredRecipe:
    def __init__(self, folder: str, fallback_folder: str = ".") -> None:
        """The spec's paths start at `fallback_folder` if the version does not say where they did."""
        self.folder, self.fitted = folder, read_fitted(folder)
        path = storage.join(folder, "spec.yaml")
        content = storage.read_if_present(path)
        if content is None:
            raise DamagedVersion(f"{path} is missing")
        self.spec: Spec = parse_stored_spec(content, path, self.fitted.folder or fallback_folder)
        self.steps = make_steps(self.spec)
        self._vocabularies = {analysis_name(name): name for name in self.spec.vocabularies}
        self._analyses = {analysis.name: analysis for step in self.steps for analysis in step.analyses}

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        """The types that the columns of all the sources had, by the names that the steps know them by."""
        if not self.fitted.columns:
            return {}
        return {
            field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.fitted.columns)))
        }

    def code_path(self, step: Step) -> str | None:
        path = self.fitted.code.get(step.stage.name)
        return path and storage.join(self.folder, path)

    def artifact(self, name: str) -> Any:
        """Return what an analysis found, or `NOT_KEPT`."""
        if name in self._vocabularies:
            return ready_vocabulary(self._vocabularies[name], self.folder)
        if self._analyses[name].fits_values:
            values = next((each for each in self.fitted.steps if each.step == name), None)
            if values is None:
                raise DamagedVersion(f"{self.folder} lacks the fitted values of {name}")
            return values
        try:
            return self._analyses[name].loader()(self.folder)
        except FileNotFoundError:
            return NOT_KEPT


def recipe_files(spec: Spec, source: Branch) -> tuple[Fitted, dict[str, bytes]]:
    """Return what a version must say about its recipe apart from the fitted values, and the code that it must keep."""
    types: ColumnTypes = {}
    for step in source.steps:
        if step.branch and step.second_source:
            types |= {step.second_source.prefix + name: kind for name, kind in step.branch.read_plan.seen.items()}
    schema = pa.schema((name, kind) for name, kind in (types | source.read_plan.seen).items() if kind is not None)
    with_code = {f"code/step-{step.at[1]}.py": step for step in source.steps if step.code is not None}
    fitted = Fitted(
        columns=base64.b64encode(schema.serialize()).decode(),
        joined={step.stage.name: list(step.adds) for step in source.steps if step.adds},
        folder=spec.origin.folder.encode(errors="replace").decode(),
        code={step.stage.name: path for path, step in with_code.items()},
    )
    return fitted, {path: step.code or b"" for path, step in with_code.items()}


def with_values(fitted: Fitted, names: Sequence[str], saved: Mapping[str, Any]) -> Fitted:
    """Add the fitted values among what the analyses saved, in the order of their `names`."""
    return fitted.model_copy(
        update={"steps": [saved[name] for name in names if isinstance(saved.get(name), FittedValues)]}
    )
