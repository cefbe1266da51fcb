"""A part's shards must follow from that part alone, so an incremental build refuses what brings parts together."""

from collections.abc import Sequence

from recordmill.schemas.base import Misplaced
from recordmill.schemas.output import Checks, Output
from recordmill.schemas.splits import Splits
from recordmill.schemas.steps import StepSpec

_ACROSS_PARTS = ("group", "dedupe", "near_dedupe", "window", "resample", "pack")
_REFUSAL = "`{}` looks at the rows of all parts together, so it cannot go with `output.incremental`"


def check_incremental(steps: Sequence[StepSpec], splits: Splits | None, output: Output, checks: Checks) -> None:
    if output.incremental is None:
        if checks.max_new_drift is not None:
            raise Misplaced("this compares new parts, so it needs `output.incremental`", "checks", "max_new_drift")
        return
    for index, step in enumerate(steps):
        if step.kind in _ACROSS_PARTS:
            raise Misplaced(_REFUSAL.format(step.kind), "steps", index, step.kind)
    if splits and splits.stratify is not None:
        raise Misplaced(_REFUSAL.format("stratify"), "splits", "stratify")
    if output.shards not in (None, "per_file"):
        message = "with `output.incremental` each part has shards of its own, so `shards` cannot be a number"
        raise Misplaced(f"{message}; `shard_size` limits their size", "output", "shards")
