"""A checked spec from whatever the caller has."""

from collections.abc import Sequence

from recordmill.schemas.loading import make_spec
from recordmill.schemas.spec import Spec
from recordmill.transforms.graph.specs import SpecLike, explained, read_document

__all__ = ["SpecLike", "explained", "resolve_spec"]


def resolve_spec(spec: SpecLike, inputs: Sequence[str] = (), settings: Sequence[str] = ()) -> Spec:
    """Paths are relative to a spec file's folder, and else to the working folder."""
    return make_spec(*read_document(spec), inputs, settings)
