"""Find the steps, and the fields of a source's objects, that some columns are made from."""

from collections.abc import Sequence
from typing import Any

from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.fields import FieldUse
from recordmill.transforms.sources.reader import ColumnTypes
from recordmill.transforms.steps.base.fields import FieldTrace
from recordmill.transforms.steps.base.step import RowEffect, Step
from recordmill.transforms.steps.field_tree import FieldTree


def steps_behind(steps: Sequence[Step], uses: Sequence[ColumnUse]) -> list[Step]:
    """Return the steps without those that only choose rows, or make columns for such a choice."""
    live, kept = {name.casefold() for use in uses for name in use.names}, []
    for step in reversed(steps):
        if step.effect in (RowEffect.MORE, RowEffect.MERGED) or any(name.casefold() in live for name in step.writes):
            kept.append(step)
            live.update(name.casefold() for use in step.reads for name in use.names)
    return kept[::-1]


def fields_behind(seen: ColumnTypes, *routes: tuple[Sequence[Step], Sequence[ColumnUse]]) -> FieldTree:
    """Return the parts of a source that are read on any route: by its steps, and then by its uses.

    Where no column has been `seen`, any name that is read may be one.
    """
    named, whole = set(), set()
    for steps, uses in routes:
        reads = [*uses, *(use for step in steps for use in step.reads)]
        trace = FieldTrace(seen or dict.fromkeys(name for use in reads for name in use.refs), "")
        for step in steps:
            step.trace_fields(trace)
        for use in uses:
            trace.use_whole(*trace.read(use).values())
        named |= trace.named
        whole |= trace.whole
    fields = FieldUse(whole=frozenset(whole))
    tree: dict[str, Any] = {}
    for path in sorted(path for path in named if len(path) > 1):
        node = tree
        for end, name in enumerate(path, 1):
            node = node.setdefault(name.casefold(), {})
            if fields.is_whole(path[:end]):
                break
    return {name: below for name, below in tree.items() if below}
