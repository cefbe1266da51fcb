"""Rewrites that make steps quicker and change no result: SQL steps are moved together, and then share queries."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import PlannedStep
from recordmill.transforms.steps.base.node import Node
from recordmill.transforms.steps.base.step import FusableStep, RowEffect

_WORTH_MOVING = 3
"""Steps keep their written order unless moving them saves this many queries."""
_MOST_FUSED = 64


def move_sql_together(nodes: Sequence[Node]) -> list[Node]:
    """Reorder the steps of a build that any reject fails, so that no published result can show their order.

    Only fitted columns and SQL columns move, and never past any other step or one that drops rows.
    """
    if any(node.is_function for node in nodes):
        return list(nodes)
    ordered: list[Node] = []
    for may_move, run in groupby(nodes, _may_move):
        written = list(run)
        moved = group_fusable_steps(written) if may_move else written
        ordered += moved if _count_queries(moved) + _WORTH_MOVING <= _count_queries(written) else written
    return ordered


def group_fusable_steps(nodes: Sequence[Node]) -> list[Node]:
    """Put the fusable steps side by side, as far as the names that they read and write allow."""
    if any(node.is_function for node in nodes):
        return list(nodes)
    rounds: dict[Node, int] = {}
    written: dict[str, int] = {}
    read: dict[str, int] = {}
    for node in nodes:
        reads = {name.casefold() for use in node.uses for name in use.names}
        writes = {name.casefold() for name in node.writes}
        earliest = max([written.get(name, 0) for name in reads | writes] + [read.get(name, 0) for name in writes] + [0])
        # Odd rounds are for the fusable steps, and even ones for the others.
        rounds[node] = earliest + (earliest % 2 != _is_fusable(node))
        written.update(dict.fromkeys(writes, rounds[node]))
        read.update({name: max(read.get(name, 0), rounds[node]) for name in reads})
    return sorted(nodes, key=rounds.__getitem__)


def fuse_steps(steps: Sequence[PlannedStep]) -> tuple[PlannedStep, ...]:
    """Have each fusable step also do the work of those that follow it."""
    fused = list(steps)
    for index, planned in enumerate(steps):
        if isinstance(planned.step, FusableStep) and (
            later := _fusable_run(steps[index : index + 1 + _MOST_FUSED])[1:]
        ):
            fused[index] = replace(planned, step=planned.step.fuse(later))
    return tuple(fused)


def _fusable_run(steps: Sequence[PlannedStep]) -> list[FusableStep]:
    """Return the first steps, up to one that reads what an earlier one writes, or through one that drops rows."""
    run: list[FusableStep] = []
    written: set[str] = set()
    for planned in steps:
        if not (isinstance(planned.step, FusableStep) and planned.step.can_fuse):
            break
        if any(name.casefold() in written for use in planned.reads for name in use.names):
            break
        run.append(planned.step)
        if not planned.writes:
            break
        written.update(name.casefold() for name in planned.writes)
    return run


def _is_fusable(node: Node) -> bool:
    return isinstance(node.step, FusableStep)


def _may_move(node: Node) -> bool:
    return node.effect is RowEffect.SAME and bool(node.made(Origin.FITTED) or (_is_fusable(node) and node.writes))


def _count_queries(nodes: Sequence[Node]) -> int:
    return sum(is_fusable for is_fusable, _ in groupby(nodes, _is_fusable))
