"""Find the columns and fields that every file must have: the used ones, unless the spec allows them to be missing."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from recordmill.schemas.spec import Spec
from recordmill.transforms.plan.graph import ColumnGraph, feature_uses
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.file_checks import has_field
from recordmill.transforms.sources.reader import ColumnTypes
from recordmill.transforms.steps.base.step import RowEffect, Step
from recordmill.transforms.steps.base.versions import Header

_COALESCE = re.compile(r"\b(?:coalesce|ifnull)\s*\(([^()]*)", re.IGNORECASE)
_PLAIN_FIELD = re.compile(r"""("[^"]*"|\w+)(\.("[^"]*"|\w+)|\['[^']*'\])*""")


def expected_columns(spec: Spec, graph: ColumnGraph, uses: Sequence[ColumnUse], known: Collection[str]) -> set[str]:
    """Return the columns of some uses, as `known` spells them, except those that may be missing.

    A column may be missing if a feature that takes it is optional or has a default, if it is only read to make such
    features, or if SQL gives it to `coalesce` at its first use and in every filter.
    """
    optional = _optional_columns(spec)
    excused = {use.at for node in graph.nodes if node.writes and optional.issuperset(node.writes) for use in node.uses}
    filters = {
        use.at for node in graph.nodes if node.effect is RowEffect.FEWER and not node.writes for use in node.uses
    }
    expected, coalesced = set[str](), set[str]()
    for use in uses:
        here = {names[0] for names in _coalesce_arguments(use)}
        coalesced |= here
        if use.at not in excused and not use.is_optional:
            declared = here if use.at in filters else coalesced
            expected.update(name for name in use.resolve(known) if name.casefold() not in declared)
    declared = {name.casefold() for name in optional}
    return {name for name in expected if name.casefold() not in declared}


def expected_fields(spec: Spec, steps: Sequence[Step], seen: ColumnTypes, prefix: str) -> frozenset[FieldPath]:
    """Return the fields of objects, outside lists, whose first use does not declare that they may be missing."""
    header = Header.of_types(seen, prefix)
    if not any(map(header.may_have_fields, seen)):
        return frozenset()
    optional, graph = _optional_columns(spec), ColumnGraph(steps, header)
    is_expected: dict[FieldPath, bool] = {}

    def record(named: Collection[FieldPath], coalesced: Collection[str], *, is_optional: bool) -> None:
        for column, *fields in named:
            path = (column, *(name.casefold() for name in fields))
            is_expected.setdefault(path, not is_optional and path[-1] not in coalesced)

    # A user function may fill in any field, so nothing after it counts.
    for node in takewhile(lambda node: not node.is_function, graph.nodes):
        coalesced = {names[-1] for use in node.uses for names in _coalesce_arguments(use)}
        coalesced |= {
            path[-1].casefold() for each in node.inputs if each.name.casefold() in coalesced for path in each.paths
        }
        is_optional = bool(node.writes) and optional.issuperset(node.writes)
        only_renames = node.writes and all(use.sql and _PLAIN_FIELD.fullmatch(use.text) for use in node.uses)
        if is_optional or not only_renames:
            record(node.fields.named, coalesced, is_optional=is_optional)
    for column in [] if graph.functions else graph.resolve(feature_uses(spec)):
        record(column.paths, (), is_optional=column.name in optional)
    paths = (path for path, expected in is_expected.items() if expected and len(path) > 1)
    return frozenset(path for path in paths if has_field(seen.get(path[0]), path[1:]))


def _optional_columns(spec: Spec) -> set[str]:
    """Return the columns of the features that are optional or have a default."""
    features = spec.all_features.items()
    return {spec.column_of(name) for name, each in features if each.optional or each.default is not None}


def _coalesce_arguments(use: ColumnUse) -> list[list[str]]:
    """Return each argument of `coalesce` as the names of a column and its fields, in lower case."""
    arguments = (each for found in _COALESCE.findall(use.text) for each in found.split(",")) if use.sql else ()
    return [[name.strip("\"'] \n").casefold() for name in re.split(r"\.|\[(?=')", each)] for each in arguments]
