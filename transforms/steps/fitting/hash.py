"""This is the `hash` step. It has the form of a fitted step, with nothing to fit."""

from typing import Any

import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import STRING, Indices, is_text, number_array, valid_of
from recordmill.transforms.kernels.farmhash import hash_buckets
from recordmill.transforms.rows.cells.convert import Converted, describe_type
from recordmill.transforms.steps.base.step import Context
from recordmill.transforms.steps.fitting.fit import FittedColumn


class Hash(FittedColumn):
    """Gives each text its bucket. An integer hashes as its decimal digits."""

    reads_spelling = True

    def analysis(self, spec: Spec) -> None:
        return None

    def read(self, values: pa.Array) -> Converted:
        kind = values.type
        if not (is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind)):
            raise SpecError(f"`hash` takes text or integers, but the column holds {describe_type(kind)}; cast it first")
        return (values if is_text(kind) else values.cast(STRING)), []

    def change(self, values: pa.Array, fitted: dict[str, Any], positions: Indices | None, context: Context) -> pa.Array:
        return number_array(hash_buckets(values, self.options.buckets), valid_of(values))
