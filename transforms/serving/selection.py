"""Serving runs only the steps that the wanted features need. They are chosen here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recordmill.schemas.errors import SpecError
from recordmill.transforms.plan.needs import needs_of
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.steps.step import RowEffect, Step


@dataclass(frozen=True)
class Selection:
    steps: tuple[Step, ...]
    required: frozenset[str]
    """The columns that the caller must give."""
    offered: frozenset[str] = frozenset()
    """The caller's other columns, which a `python` step may read."""


def select_steps(recipe: StoredRecipe, features: Sequence[str], given: Collection[str], *, trusted: bool) -> Selection:
    """Choose the steps for some features, for rows that have the `given` columns."""
    steps, known = recipe.steps, {*recipe.types, *recipe.spec.source.types} or set(given)
    columns = [recipe.spec.column_of(name) for name in features]
    function = _last_needed_function(steps, columns, known)
    for name, column in zip(features, columns, strict=True):
        _refuse_other_rows(steps, name, column, known, function)
    needs = needs_of(steps, columns, known)
    run, required = set(needs.steps), needs.inputs
    if function is not None:
        _check_function(recipe, steps[function], trusted)
        # The function may read or make any column, so all that can run before it does.
        folded = {name.casefold() for name in given}
        run -= set(range(function))
        run |= {index for index in range(function + 1) if _can_run(steps, index, known, folded)}
        required = frozenset()
    run |= _checks_of(steps, run, known, needs.inputs)
    served = (steps[index].for_serving(recipe.code_path(steps[index])) for index in sorted(run))
    offered = frozenset(() if function is None else given)
    return Selection(_with_like_steps_together([step for step in served if step]), required, offered)


def _last_needed_function(steps: Sequence[Step], columns: Sequence[str], known: Collection[str]) -> int | None:
    opaque = [index for index, step in enumerate(steps) if step.opaque]
    return opaque[-1] if opaque and needs_of(steps[opaque[-1] :], columns, known).inputs else None


def _refuse_other_rows(
    steps: Sequence[Step], feature: str, column: str, known: Collection[str], function: int | None
) -> None:
    """Refuse a feature whose values a step spreads over several rows, or gathers from several."""
    for index, step in enumerate(steps):
        if not step.reshapes and step.effect is not RowEffect.MERGED:
            continue
        live = needs_of(steps[index + 1 :], [column], known).inputs
        touched = live - set(step.key) if step.effect is RowEffect.MERGED else live & set(step.reshapes)
        if touched or (function is not None and live):
            raise SpecError(
                f"the feature {feature!r} passes through {step.stage.name}, so one row does not give one value of it; "
                "leave it out with `features` or `without`"
            )


def _check_function(recipe: StoredRecipe, step: Step, trusted: bool) -> None:
    if recipe.code_path(step) is None:
        raise SpecError(f"{step.stage.name} cannot run: release 0.1.0 kept no Python files; build the dataset again")
    if not trusted:
        raise SpecError(f"{step.stage.name} runs code that is stored with the dataset; allow that with `trusted`")


def _can_run(steps: Sequence[Step], index: int, known: Collection[str], given: Collection[str]) -> bool:
    """Return whether a step's columns are all given, or can come from an earlier function."""
    if not steps[index].writes and not steps[index].opaque:
        return False
    inputs = needs_of(steps[: index + 1], (), known, [index]).inputs
    follows_function = any(step.opaque for step in steps[:index])
    return all(name.casefold() in given or (follows_function and name not in known) for name in inputs)


def _checks_of(steps: Sequence[Step], run: Collection[int], known: Collection[str], inputs: frozenset[str]) -> set[int]:
    """Return the steps that only reject rows, with what they need, as far as that takes no further column."""
    found: set[int] = set()
    for index, step in enumerate(steps):
        if step.reshapes or step.effect is RowEffect.MERGED:
            break
        if step.effect is RowEffect.SAME and not step.writes:
            needs = needs_of(steps[: index + 1], (), known, [index])
            has_functions = all(at in run for at in range(index) if steps[at].opaque)
            if needs.inputs <= inputs and has_functions:
                found |= needs.steps
    return found


def _with_like_steps_together(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Put the steps that work with their neighbours side by side, as far as the columns that they use allow."""
    if any(step.opaque for step in steps):
        return tuple(steps)
    rounds: list[int] = []
    written: dict[str, int] = {}
    read: dict[str, int] = {}
    for step in steps:
        reads = {name.casefold() for use in step.reads for name in use.names}
        writes = {name.casefold() for name in step.writes}
        earliest = max([written.get(name, 0) for name in reads | writes] + [read.get(name, 0) for name in writes] + [0])
        # Odd rounds are for those steps, and even ones for the others.
        rounds.append(earliest + (earliest % 2 != step.works_with_neighbours))
        written.update(dict.fromkeys(writes, rounds[-1]))
        read.update({name: max(read.get(name, 0), rounds[-1]) for name in reads})
    return tuple(step for _, step in sorted(zip(rounds, steps, strict=True), key=lambda pair: pair[0]))
