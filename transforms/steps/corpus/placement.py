"""A step that names the file and line of each row that it drops must stand where the rows still have those."""

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.spec import Spec


def check_before_packing(at: Location, spec: Spec) -> None:
    if any(step.pack for step in spec.steps[: int(at[1])]):
        raise SpecError("this compares the source's rows, which `pack` has cut up and joined; put it before `pack`", at)
