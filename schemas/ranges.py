"""Expansion of ranges such as `I1..I13`, and of `each` steps, before a spec is validated.

The expanded spec is the one that is built and stored. Every value in it keeps the line that it came from.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, get_args

from recordmill.schemas.base import COLUMN_LIST, FieldError, Model, as_list
from recordmill.schemas.errors import Location, unknown
from recordmill.schemas.steps import STEP_MODELS, StepSpec
from recordmill.schemas.yaml_file import Lines

MAX_EXPANDED_ITEMS = 100_000
"""The most names and steps that the ranges and `each` steps of one spec may expand to."""

_PLACEHOLDER = "$column"
_RANGE = re.compile(r"(.*\d.*?)\.\.(.*\d.*)")
_SOURCE_LISTS, _SOURCE_MAPS = ("columns", "repeated"), ("types", "lists", "date_format", "decode")


def expand(data: Mapping[str, Any], lines: Lines) -> tuple[dict[str, Any], Lines]:
    """Return a spec's data with its ranges and `each` steps expanded, and the lines of the result's keys."""
    expander = _Expander(_literal_names(data))
    expanded = expander.expand_spec(data)
    return expanded, expander.move_lines(lines)


def range_as_name(text: str) -> str:
    """Return advice on how to use a column whose name looks like a range."""
    return f"""for a column that is named {text}, add the step `derive: {{NAME: '"{text}"'}}` and use NAME"""


def expand_range(text: str) -> Iterator[str]:
    """Yield the names in a range such as `I1..I13`. Raise `ValueError` if it is malformed."""
    first, _, last = text.partition("..")
    starts, ends = (re.split(r"([0-9]+)", end) for end in (first, last))
    differing = [at for at, (start, end) in enumerate(zip(starts, ends, strict=False)) if start != end]
    at = differing[0] if differing else 0
    if len(starts) != len(ends) or len(differing) != 1 or at % 2 == 0 or int(starts[at]) >= int(ends[at]):
        raise ValueError(f"the range {text!r} needs equal prefixes and rising numbers, as in I1..I13")
    width = len(starts[at]) if starts[at].startswith("0") else 0
    if f"{int(ends[at]):0{width}}" != ends[at]:
        raise ValueError(f"the ends of the range {text!r} need their leading zeros alike, as in f01..f12")
    for number in range(int(starts[at]), int(ends[at]) + 1):
        yield "".join([*starts[:at], f"{number:0{width}}", *starts[at + 1 :]])


class _Expander:
    """A walk over the keys of a spec that list columns. Malformed values pass through, for the models to refuse."""

    def __init__(self, literal_names: Collection[str]) -> None:
        self._literal_names = literal_names
        self._items_left = MAX_EXPANDED_ITEMS
        self._renumbered: set[Location] = set()
        """The lists of steps that hold an `each`."""
        self._moves: list[tuple[Location, Location, str | None]] = []
        """The old and new location of each value that moved, and the name that replaced `$column` in it."""

    def expand_spec(self, data: Mapping[str, Any]) -> dict[str, Any]:
        spec = self._expand_section(data, (), maps=("vocabularies", "features", "feature_lists"))
        for section, lists, maps in (
            ("source", _SOURCE_LISTS, _SOURCE_MAPS),
            ("splits", ("key",), ()),
            ("checks", (), ("max_drift", "max_skew", "max_new_drift")),
        ):
            if section in spec:
                spec[section] = self._expand_section(spec[section], (section,), lists, maps)
        if isinstance(spec.get("sources"), Mapping):
            spec["sources"] = {
                name: self._expand_steps(self._expand_source(source, ("sources", name)), ("sources", name))
                for name, source in spec["sources"].items()
            }
        return dict(self._expand_steps(spec, ()))

    def move_lines(self, lines: Lines) -> Lines:
        """Return the lines of the expanded spec's keys, given those of the original."""
        moved = dict(lines)
        if not self._moves:
            return moved
        below: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for keys in lines:
            for end in range(1, len(keys) + 1):
                below.setdefault(keys[:end], []).append(keys)
        for steps in self._renumbered:
            for keys in below.get(tuple(map(str, steps)), ()):
                if len(keys) > len(steps):
                    del moved[keys]
        for old, new, column in self._moves:
            start, target = tuple(map(str, old)), tuple(map(str, new))
            for keys in below.get(start, ()):
                moved[(*target, *(_substitute(key, column) for key in keys[len(start) :]))] = lines[keys]
        return moved

    def _expand_source(self, source: Any, at: Location) -> Any:
        return self._expand_section(source, at, _SOURCE_LISTS, _SOURCE_MAPS)

    def _expand_steps(self, section: Any, at: Location) -> Any:
        """Return the spec, or one of its sources, with its steps expanded."""
        if not (isinstance(section, Mapping) and isinstance(section.get("steps"), list)):
            return section
        at = (*at, "steps")
        steps = [new for index, step in enumerate(section["steps"]) for new in self._expand_each(step, (*at, index))]
        if at in self._renumbered:
            self._moves += [(old, (*at, index), column) for index, (_, old, column) in enumerate(steps)]
        return {**section, "steps": [self._expand_step(step, old) for step, old, _ in steps]}

    def _expand_each(self, step: Any, at: Location) -> Iterator[tuple[Any, Location, str | None]]:
        """Yield (step, original location, column) for every copy that an `each` makes, or once for any other step."""
        if not (isinstance(step, Mapping) and list(step) == ["each"]):
            yield step, at, None
            return
        self._renumbered.add(at[:-1])
        options, at = step["each"], (*at, "each")
        for key in options if isinstance(options, Mapping) else ():
            if key not in ("column", "steps"):
                raise FieldError(unknown("key", str(key), ["column", "steps"]), *at, str(key))
        if not (isinstance(options, Mapping) and options.get("column") and isinstance(options.get("steps"), list)):
            raise FieldError("`each` takes `column`, a list or a range, and a list of `steps`", *at)
        for column in as_list(self._expand_list(options["column"], (*at, "column"))):
            if isinstance(column, list | Mapping):
                raise FieldError("`column` takes names and ranges", *at, "column")
            for index, inner in enumerate(options["steps"]):
                if isinstance(inner, Mapping) and "each" in inner:
                    raise FieldError("one `each` cannot hold another", *at, "steps", index)
                self._count_item(at)
                yield _substitute(inner, str(column)), (*at, "steps", index), str(column)

    def _expand_step(self, step: Any, at: Location) -> Any:
        step = self._expand_section(step, at, _column_list_keys(StepSpec))
        if not isinstance(step, dict):
            return step
        for kind in step.keys() & STEP_MODELS:
            model = STEP_MODELS[kind]
            options = step[kind] = self._expand_section(step[kind], (*at, kind), _column_list_keys(model))
            if isinstance(options, dict) and "source" in options and "source" in model.model_fields:
                options["source"] = self._expand_source(options["source"], (*at, kind, "source"))
        return step

    def _expand_section(
        self, section: Any, at: Location, lists: Collection[str] = (), maps: Collection[str] = ()
    ) -> Any:
        """Return a copy of a mapping, with ranges expanded in its `lists` and in the keys of its `maps`."""
        if not isinstance(section, Mapping):
            return section
        section = dict(section)
        for key in section.keys() & lists:
            section[key] = self._expand_list(section[key], (*at, key))
        for key in section.keys() & maps:
            section[key] = self._expand_keys(section[key], (*at, key))
        return section

    def _expand_list(self, value: Any, at: Location) -> Any:
        if not any(map(self._is_range, as_list(value))):
            return value
        return [name for item in as_list(value) for name in self._expand_item(item, at)]

    def _expand_keys(self, mapping: Any, at: Location) -> Any:
        """Expand the ranges among a mapping's keys. An explicit name overrides a range that holds it."""
        if not isinstance(mapping, Mapping):
            return mapping
        expanded = {}
        for key, value in mapping.items():
            if not self._is_range(key):
                expanded[key] = value
                continue
            for name in self._expand_item(key, (*at, key)):
                if name in expanded and name not in mapping:
                    raise FieldError(f"{name!r} is in two ranges", *at, key)
                expanded[name] = mapping[name] if name in mapping else _substitute(value, name)
                if name not in mapping:
                    self._moves.append(((*at, key), (*at, name), name))
        return expanded

    def _is_range(self, item: Any) -> bool:
        return isinstance(item, str) and item not in self._literal_names and _RANGE.fullmatch(item) is not None

    def _expand_item(self, item: Any, at: Location) -> list[Any]:
        if not self._is_range(item):
            return [item]
        names = []
        try:
            for name in expand_range(item):
                self._count_item(at)
                names.append(name)
        except ValueError as error:
            raise FieldError(f"{error}; {range_as_name(item)}", *at) from None
        return names

    def _count_item(self, at: Location) -> None:
        self._items_left -= 1
        if self._items_left < 0:
            limit = f"the limit of {MAX_EXPANDED_ITEMS:,} items"
            raise FieldError(f"the ranges and `each` steps stand for more than {limit}", *at)


@cache
def _column_list_keys(model: type[Model]) -> list[str]:
    """Return the keys of a model whose type is marked with `COLUMN_LIST`, whether or not they are optional."""
    return [
        field.alias or name
        for name, field in model.model_fields.items()
        if COLUMN_LIST in field.metadata or any(COLUMN_LIST in get_args(kind) for kind in get_args(field.annotation))
    ]


def _substitute(value: Any, column: str | None) -> Any:
    """Replace `$column` with a column's name throughout a value, including its keys."""
    if column is None:
        return value
    if isinstance(value, Mapping):
        return {_substitute(key, column): _substitute(item, column) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, column) for item in value]
    return value.replace(_PLACEHOLDER, column) if isinstance(value, str) else value


def _literal_names(data: Mapping[str, Any]) -> set[str]:
    """Return the names that the steps use for a single column or vocabulary. These are never read as ranges."""
    names: set[Any] = set()
    sources = data["sources"].values() if isinstance(data.get("sources"), Mapping) else ()
    lists = [section.get("steps") for section in (data, *sources) if isinstance(section, Mapping)]
    for step in (step for steps in lists if isinstance(steps, list) for step in steps):
        for kind, options in step.items() if isinstance(step, Mapping) else ():
            if isinstance(options, Mapping):
                named = options if kind == "derive" else [options.get(key) for key in ("from", "to", "vocabulary")]
                names.update(name for name in named if isinstance(name, str))
    return names
