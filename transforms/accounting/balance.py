"""Checks on the counts of finished passes. Counts that do not balance mean that work was lost or repeated."""

from collections.abc import Sequence
from itertools import pairwise

from recordmill.schemas.errors import InputError, RecordmillError
from recordmill.schemas.manifest import StageCounts
from recordmill.transforms.accounting.counts import READ, UNITE, Count, Counts, Stage, StageKind

_LOST = "the runner lost or repeated rows, so nothing was published"


def require_equal(first: str, expected: int, second: str, found: int) -> None:
    """Raise the error for lost or repeated rows unless two counts agree. `first` and `second` describe them."""
    if expected != found:
        raise RecordmillError(f"{_LOST}: {first} {expected:,}, but {second} {found:,}")


def check_passes(passes: Sequence[tuple[Sequence[Stage], Counts]]) -> None:
    """Check the counts and the input of each pass of a build, and that all the passes read the same number of rows."""
    read = passes[-1][1].rows[READ, Count.IN]
    for number, (stages, counts) in enumerate(passes, 1):
        _check_shuffles(counts)
        _check_stages(stages, counts)
        _check_handovers(stages, counts)
        _check_input(counts)
        require_equal(f"pass {number} read", counts.rows[READ, Count.IN], "the last pass read", read)


def describe_type_conflict(path: Sequence[str], first: str, second: str) -> str:
    """Return the message for a column or nested field that has two types, with advice on how to give it one."""
    advice = (
        f"give it one, as in `types: {{{path[0]}: TYPE}}`"
        if len(path) == 1
        else "list the two kinds of files as separate `sources`, and `derive` one type in their `steps`"
    )
    return f"{'.'.join(path)} holds {first} in some of the input and {second} elsewhere; {advice}"


def _check_input(counts: Counts) -> None:
    """Raise the input errors that show only after a whole pass: a misread file, or a column of unrelated types."""
    for (file, _), message in sorted(counts.file_checks.items()):
        if message is not None:
            raise InputError(f"{file}: {message}")
    for (name, first), (other, second) in pairwise(sorted(counts.type_families)):
        if name == other:
            source, _, column = name.rpartition(": ")
            message = describe_type_conflict(column.split("."), first, second)
            raise InputError(f"{source}: {message}" if source else message)


def _check_shuffles(counts: Counts) -> None:
    """Check that each shuffle received the rows that it sent, by their number and the sum of their keys."""
    for stage in sorted(counts.key_sums, key=lambda stage: stage.name):
        sent, received = counts.rows[stage, Count.SENT], counts.rows[stage, Count.RECEIVED]
        require_equal(f"{stage.name} sent", sent, "it received", received)
        if counts.key_sums[stage] % 2**64:
            raise RecordmillError(f"{_LOST}: {stage.name} received other rows than it sent")


def _check_stages(stages: Sequence[Stage], counts: Counts) -> None:
    """Check that each stage accounts for all its rows and tokens."""
    for stage in map(counts.of, stages):
        accounted = stage.rows_out + stage.rejected + stage.filtered + stage.merged
        require_equal(f"{stage.name} took or added", stage.rows_in + stage.added, "it accounts for", accounted)
        for split, tokens in (stage.tokens or {}).items():
            accounted = tokens.packed + tokens.truncated + tokens.remainder
            require_equal(f"the tokens of {split} in {stage.name} were", tokens.tokens_in, "it accounts for", accounted)


def _check_handovers(stages: Sequence[Stage], counts: Counts) -> None:
    """Check that each stage took as many rows as the one before it gave, within each source and after their union."""
    chains: dict[str | None, list[StageCounts]] = {}
    for stage in stages:
        if stage.kind is not StageKind.JOINED_READ:
            chains.setdefault(stage.source, []).append(counts.of(stage))
    main = chains.pop(None)
    if chains:
        read, united = main.pop(0), counts.of(UNITE)
        require_equal(
            "the sources read", sum(chain[0].rows_in for chain in chains.values()), "the sum is", read.rows_in
        )
        given = sum(chain[-1].rows_out for chain in chains.values())
        require_equal("the sources gave", given, f"{united.name} took", united.rows_in)
    for chain in (*chains.values(), main):
        for earlier, later in pairwise(chain):
            require_equal(f"{earlier.name} gave", earlier.rows_out, f"{later.name} took", later.rows_in)
