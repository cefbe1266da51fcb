"""Every file and source must have the used columns, unless the spec declares that they may be missing."""

import re
from collections.abc import Collection, Sequence

from recordmill.schemas.spec import Spec
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.steps.step import Step

_COALESCE = re.compile(r"\b(?:coalesce|ifnull)\s*\(([^()]*)", re.IGNORECASE)


def expected_columns(spec: Spec, steps: Sequence[Step], uses: Sequence[ColumnUse], known: Collection[str]) -> set[str]:
    """Return the columns of some uses, as `known` spells them, but for those that may be missing.

    A column may be missing if a feature that takes it is optional or has a default, if it is only read to make such
    features, or if SQL gives it to `coalesce`.
    """
    lenient = {
        spec.column_of(name) for name, each in spec.all_features.items() if each.optional or each.default is not None
    }
    excused = {use.at for step in steps if step.writes and lenient.issuperset(step.writes) for use in step.reads}
    declared = {name.casefold() for name in lenient}
    for arguments in (found for use in uses if use.sql for found in _COALESCE.findall(use.text)):
        declared.update(argument.strip(' "').casefold().partition(".")[0] for argument in arguments.split(","))
    names = {name for use in uses if use.at not in excused and not use.is_optional for name in use.resolve(known)}
    return {name for name in names if name.casefold() not in declared}
