"""The counts of a pass must balance. If they do not, work was lost or repeated, and nothing may be published."""

from collections.abc import Sequence
from itertools import pairwise

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import StageCounts
from recordmill.transforms.accounting.counts import Count, Counts
from recordmill.transforms.accounting.misreadings import refuse_misread_input
from recordmill.transforms.accounting.stages import READ, UNITE, Stage, StageKind

_LOST = "the runner lost or repeated rows, so nothing was published"


def require_equal(first: str, expected: int, second: str, found: int) -> None:
    if expected != found:
        raise RecordmillError(f"{_LOST}: {first} {expected:,}, but {second} {found:,}")


def check_passes(passes: Sequence[tuple[Sequence[Stage], Counts]]) -> None:
    """Check the counts and the input of each pass of a build, and that all the passes read the same number of rows."""
    read = passes[-1][1].rows[READ, Count.IN]
    for number, (stages, counts) in enumerate(passes, 1):
        _check_exchanges(counts)
        _check_stages(stages, counts)
        refuse_misread_input(counts)
        require_equal(f"pass {number} read", counts.rows[READ, Count.IN], "the last pass read", read)


def _check_exchanges(counts: Counts) -> None:
    for stage in sorted(counts.key_sums, key=lambda stage: stage.name):
        sent, received = counts.rows[stage, Count.SENT], counts.rows[stage, Count.RECEIVED]
        require_equal(f"{stage.name} sent", sent, "it received", received)
        if counts.key_sums[stage] % 2**64:
            raise RecordmillError(f"{_LOST}: {stage.name} received other rows than it sent")


def _check_stages(stages: Sequence[Stage], counts: Counts) -> None:
    for stage in map(counts.of, stages):
        left = stage.rows_out + stage.rejected + stage.filtered + stage.merged
        require_equal(f"{stage.name} took or added", stage.rows_in + stage.added, "it accounts for", left)
        for split, tokens in (stage.tokens or {}).items():
            left = tokens.packed + tokens.truncated + tokens.remainder
            require_equal(f"the tokens of {split} in {stage.name} were", tokens.tokens_in, "it accounts for", left)
    chains: dict[str | None, list[StageCounts]] = {}
    for each in stages:
        if each.kind is not StageKind.JOINED_READ:
            chains.setdefault(each.source, []).append(counts.of(each))
    main = chains.pop(None)
    if chains:
        read, united = main.pop(0), counts.of(UNITE)
        require_equal("the sources read", sum(own[0].rows_in for own in chains.values()), "the sum is", read.rows_in)
        given = sum(own[-1].rows_out for own in chains.values())
        require_equal("the sources gave", given, f"{united.name} took", united.rows_in)
    for chain in (*chains.values(), main):
        for earlier, later in pairwise(chain):
            require_equal(f"{earlier.name} gave", earlier.rows_out, f"{later.name} took", later.rows_in)
