"""The spec, the manifest, the statistics and the errors, as typed data."""

from recordmill.schemas.errors import CheckError, InputError, RecordmillError, SpecError
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.parser import load_spec
from recordmill.schemas.spec import Spec

__all__ = ["CheckError", "InputError", "Manifest", "RecordmillError", "Spec", "SpecError", "load_spec"]
