"""Where sources are joined, a column from a row's place gives way to another source's column of that name."""

from collections.abc import Sequence
from dataclasses import replace

from recordmill.transforms.steps.step import Branch, Step


def settle_place_columns(source: Branch, steps: Sequence[Step]) -> tuple[Branch, list[Step]]:
    """Return the source and the steps without the place columns that would clash in a join.

    A file's own column wins over one from a place, and else the main source wins. A join's keys stay on both sides.
    """
    settled = list(steps)
    for index, step in enumerate(steps):
        if not (step.branch and step.second_source):
            continue
        prefix, theirs = step.second_source.prefix, step.branch.read_plan
        in_files = {prefix + name for name in theirs.seen.keys() - theirs.from_places}
        source = _without(source, in_files - {use.text for use in step.reads})
        taken = {name for name in theirs.from_places if prefix + name in source.read_plan.seen}
        if taken := taken - {use.text for use in step.second_source.reads}:
            settled[index] = step.with_branch(_without(step.branch, taken))
    places = source.read_plan.from_places
    return source, [step.replaced(place_columns=places) if step.opaque else step for step in settled]


def _without(branch: Branch, names: set[str]) -> Branch:
    read_plan = branch.read_plan
    dropped = read_plan.from_places & names
    if not dropped:
        return branch
    read_plan = replace(
        read_plan,
        from_places=read_plan.from_places - dropped,
        seen={name: kind for name, kind in read_plan.seen.items() if name not in dropped},
    )
    return replace(branch, read_plan=read_plan)
