"""Serving runs only the steps that the wanted features need. They are chosen here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recordmill.schemas.errors import SpecError
from recordmill.transforms.plan.needs import needs_of
from recordmill.transforms.plan.ordering import with_like_steps_together
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.serving.rows import MADE_COLUMNS
from recordmill.transforms.sources.registry import reader_class
from recordmill.transforms.steps.base.step import RowEffect, Step


@dataclass(frozen=True)
class Selection:
    steps: tuple[Step, ...]
    required: frozenset[str]
    """The columns that the caller must give."""
    offered: frozenset[str] = frozenset()
    """The caller's other columns, which a `python` step may read."""


def select_steps(recipe: StoredRecipe, features: Sequence[str], given: Collection[str], *, trusted: bool) -> Selection:
    """Choose the steps for some features, for rows that have the `given` columns."""
    steps, known = recipe.steps, {*recipe.types, *recipe.spec.main_source.types} or set(given)
    columns = [recipe.spec.column_of(name) for name in features]
    function = _last_needed_function(steps, columns, known)
    for name, column in zip(features, columns, strict=True):
        _refuse_other_rows(recipe, name, column, known, function)
    needs = needs_of(steps, columns, known)
    steps = list(needs.trimmed)
    run, required, offered = set(needs.steps), needs.inputs, frozenset[str]()
    if function is not None:
        _check_function(recipe, steps[function], trusted)
        # The function may read or make any column, so it gets all that there is, and all that can run before it does.
        is_varying = reader_class(recipe.spec.main_source.format).varying
        offered = frozenset([*given, *(name for name in recipe.types if is_varying and name not in MADE_COLUMNS)])
        before, required = _steps_up_to(steps[: function + 1], known, offered)
        run |= before
    run |= _checks_of(steps, run, known, needs.inputs)
    served = (steps[index].for_serving(recipe.code_path(steps[index])) for index in sorted(run))
    return Selection(with_like_steps_together([step for step in served if step]), required, offered)


def _last_needed_function(steps: Sequence[Step], columns: Sequence[str], known: Collection[str]) -> int | None:
    opaque = [index for index, step in enumerate(steps) if step.opaque]
    return opaque[-1] if opaque and needs_of(steps[opaque[-1] :], columns, known).inputs else None


def _refuse_other_rows(
    recipe: StoredRecipe, feature: str, column: str, known: Collection[str], function: int | None
) -> None:
    """Refuse a feature whose values a step spreads over several rows, gathers from several, or draws at random."""
    steps = recipe.steps
    for index, step in enumerate(steps):
        makes_many = step.draws or (step.effect is RowEffect.MORE and not step.opaque)
        spread = {*step.reshapes, *(step.writes if makes_many else ())}
        if not spread and step.effect is not RowEffect.MERGED:
            continue
        joined = {name for later in steps[index + 1 :] for name in recipe.fitted.joined.get(later.stage.name, ())}
        live = needs_of(steps[index + 1 :], [column], known).inputs - joined
        touched = live - set(step.key) if step.effect is RowEffect.MERGED else live & spread
        if touched or (function is not None and live):
            name = step.stage.name + (" with `every`" if getattr(step.options, "every", None) and step.writes else "")
            raise SpecError(
                f"the feature {feature!r} passes through {name}, so one row does not give one value of it; "
                "leave it out with `features` or `without`"
            )


def _check_function(recipe: StoredRecipe, step: Step, trusted: bool) -> None:
    if recipe.code_path(step) is None:
        raise SpecError(f"{step.stage.name} cannot run: release 0.1.0 kept no Python files; build the dataset again")
    if not trusted:
        raise SpecError(f"{step.stage.name} runs code that is stored with the dataset; allow that with `trusted`")


def _steps_up_to(
    steps: Sequence[Step], known: Collection[str], given: Collection[str]
) -> tuple[set[int], frozenset[str]]:
    """Return the steps to run before a function, and the columns that they need but the caller has not given.

    A step that lacks a column is left out if the function would then lack its result. If it replaces a column, it
    cannot be, since the function would get the old values.
    """
    run, lacking, present = set(), set[str](), {name.casefold() for name in given}
    names, follows_function = {*known, *(name for step in steps for name in step.writes)}, False
    for index, step in enumerate(steps):
        if step.effect is not RowEffect.SAME and not step.writes and not step.opaque:
            continue
        reads = {name for use in step.reads for name in use.resolve(names)}
        absent = {name for name in reads if name.casefold() not in present and (name in names or not follows_function)}
        writes = {name.casefold() for name in step.writes}
        if not absent or not present.isdisjoint(writes):
            run.add(index)
            lacking |= absent
            present |= writes
        follows_function |= step.opaque
    return run, frozenset(lacking)


def _checks_of(steps: Sequence[Step], run: Collection[int], known: Collection[str], inputs: frozenset[str]) -> set[int]:
    """Return the steps that only reject rows, with what they need, as far as that takes no further column."""
    found: set[int] = set()
    for index, step in enumerate(steps):
        if step.reshapes or step.draws or step.effect is RowEffect.MERGED:
            break
        if step.effect is RowEffect.SAME and not step.writes:
            needs = needs_of(steps[: index + 1], (), known, [index])
            has_functions = all(at in run for at in range(index) if steps[at].opaque)
            if needs.inputs <= inputs and has_functions:
                found |= needs.steps
    return found
