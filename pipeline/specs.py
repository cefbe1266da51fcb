"""A checked spec from whatever the caller has."""

import os
from collections.abc import Sequence

from recordmill.schemas.errors import SpecError
from recordmill.schemas.loading import make_spec, make_stored_spec, spec_data
from recordmill.schemas.spec import Spec
from recordmill.transforms.beam.specs import SpecLike, explained, read_document
from recordmill.transforms.dataset import lending
from recordmill.transforms.storage import storage

__all__ = ["SpecLike", "explained", "resolve_spec", "varied"]


def resolve_spec(spec: SpecLike, inputs: Sequence[str] = (), settings: Sequence[str] = ()) -> Spec:
    """Paths are relative to a spec file's folder, and else to the working folder."""
    return make_spec(*read_document(spec), inputs, settings)


def varied(
    spec: Spec, fitted_from: str | None, into_split: str | None, without: Sequence[str], output: str | None = None
) -> Spec:
    """Return a spec as `--fitted-from`, `--into-split` and `--without` change it for a build in `output`."""
    if fitted_from is not None:
        folder = fitted_from if fitted_from == lending.CURRENT else storage.resolve(os.getcwd(), fitted_from)
        spec = make_stored_spec(spec_data(spec) | {"fitted_from": folder}, spec.origin)
    if into_split is None and not without:
        return spec
    if without and spec.sources:
        raise SpecError("--without does not take a spec with `sources`; remove the features from a copy of the spec")
    from recordmill.transforms.plan import variants  # This imports the kernels.

    with explained(spec):
        spec = spec if into_split is None else variants.into_split(spec, into_split)
        spec = variants.without_features(spec, without) if without else spec
    if into_split is not None:
        with explained(spec):
            variants.check_fitting_split(spec, output and storage.resolve(os.getcwd(), output))
    return spec
