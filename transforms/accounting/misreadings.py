"""The faults of an input that show only once a pass has read all of it."""

from collections.abc import Sequence
from itertools import pairwise

from recordmill.schemas.errors import InputError
from recordmill.transforms.accounting.counts import Counts


def refuse_misread_input(counts: Counts) -> None:
    """Stop at a doubt that no row has cleared, and at a column that was read in unrelated types."""
    for (file, _), message in sorted(counts.doubts.items()):
        if message is not None:
            raise InputError(f"{file}: {message}")
    for (name, first), (other, second) in pairwise(sorted(counts.own_types)):
        if name == other:
            source, _, column = name.rpartition(": ")
            raise InputError(f"{source}{': ' * bool(source)}{unrelated_types(column.split('.'), first, second)}")


def unrelated_types(path: Sequence[str], first: str, second: str) -> str:
    """Say that a column or nested field has two types, and how to give it one."""
    advice = (
        f"give it one, as in `types: {{{path[0]}: TYPE}}`"
        if len(path) == 1
        else "list the two kinds of files as separate `sources`, and `derive` one type in their `steps`"
    )
    return f"{'.'.join(path)} holds {first} in some of the input and {second} elsewhere; {advice}"
