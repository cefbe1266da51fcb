"""Ranges such as `I1..I13`, and `each` steps, are written out here before a spec is checked.

The expanded spec is the one that is built and stored. Every value in it keeps the line that it came from.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from recordmill.schemas.base import Misplaced, listed
from recordmill.schemas.errors import Location, unknown

MOST_NAMES = 100_000
"""All the ranges and `each` steps of a spec together stand for at most this many names and steps."""

_PLACEHOLDER = "$column"
_RANGE = re.compile(r"(.*\d.*?)\.\.(.*\d.*)")
_SOURCE_LISTS, _SOURCE_MAPS = ("columns", "repeated"), ("types", "lists", "date_format", "decode")
_STEP_LISTS = {
    "group": ("by", "order_by"),
    "window": ("by", "order_by"),
    "join": ("key",),
    "decontaminate": (),
    "pack": ("columns",),
}

Lines = dict[tuple[str, ...], int]


def expand(data: Mapping[str, Any], lines: Lines) -> tuple[dict[str, Any], Lines]:
    """Return a spec's data written out, and its lines."""
    expander = _Expander(_single_names(data))
    expanded = expander.spec(data)
    moved = dict(lines)
    if expander.moves:
        below: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for keys in lines:
            for end in range(1, len(keys) + 1):
                below.setdefault(keys[:end], []).append(keys)
        for steps in expander.renumbered:
            for keys in below.get(tuple(map(str, steps)), ()):
                if len(keys) > len(steps):
                    del moved[keys]
        for old, new, column in expander.moves:
            start, target = tuple(map(str, old)), tuple(map(str, new))
            for keys in below.get(start, ()):
                moved[(*target, *(_filled(key, column) for key in keys[len(start) :]))] = lines[keys]
    return expanded, moved


def range_as_name(text: str) -> str:
    """Say how to use a column whose name looks like a range."""
    return f"""for a column that is named {text}, add the step `derive: {{NAME: '"{text}"'}}` and use NAME"""


def names_of(text: str) -> Iterator[str]:
    """Yield the names that a range stands for. Raise `ValueError` if its ends do not make one."""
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
    """Goes through the places where a spec lists columns. What has the wrong form is left for the models to refuse."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._room = names, MOST_NAMES
        self.renumbered: set[Location] = set()
        """The lists of steps that hold an `each`."""
        self.moves: list[tuple[Location, Location, str | None]] = []
        """The old and the new place of each value that has moved, with what `$column` stands for in it."""

    def spec(self, data: Mapping[str, Any]) -> dict[str, Any]:
        spec = self._within(data, (), maps=("vocabularies", "features", "feature_lists"))
        for section, lists, maps in (
            ("source", _SOURCE_LISTS, _SOURCE_MAPS),
            ("splits", ("key",), ()),
            ("checks", (), ("max_drift", "max_skew", "max_new_drift")),
        ):
            if section in spec:
                spec[section] = self._within(spec[section], (section,), lists, maps)
        if isinstance(spec.get("sources"), Mapping):
            spec["sources"] = {name: self._source(each, ("sources", name)) for name, each in spec["sources"].items()}
        return dict(self._with_steps(spec, ()))

    def _source(self, source: Any, at: Location) -> Any:
        return self._with_steps(self._within(source, at, _SOURCE_LISTS, _SOURCE_MAPS), at)

    def _with_steps(self, section: Any, at: Location) -> Any:
        """Return the spec, or one of its sources, with its steps written out."""
        if not (isinstance(section, Mapping) and isinstance(section.get("steps"), list)):
            return section
        at = (*at, "steps")
        steps = [each for index, step in enumerate(section["steps"]) for each in self._repeated(step, (*at, index))]
        if at in self.renumbered:
            self.moves += [(old, (*at, index), column) for index, (_, old, column) in enumerate(steps)]
        return {**section, "steps": [self._step(step, old) for step, old, _ in steps]}

    def _repeated(self, step: Any, at: Location) -> Iterator[tuple[Any, Location, str | None]]:
        """Yield a step or, for `each`, its steps for every column. Each comes with its place and that column."""
        if not (isinstance(step, Mapping) and list(step) == ["each"]):
            yield step, at, None
            return
        self.renumbered.add(at[:-1])
        options, at = step["each"], (*at, "each")
        for key in options if isinstance(options, Mapping) else ():
            if key not in ("column", "steps"):
                raise Misplaced(unknown("key", str(key), ["column", "steps"]), *at, str(key))
        if not (isinstance(options, Mapping) and options.get("column") and isinstance(options.get("steps"), list)):
            raise Misplaced("`each` takes `column`, a list or a range, and a list of `steps`", *at)
        for column in listed(self._list(options["column"], (*at, "column"))):
            if isinstance(column, list | Mapping):
                raise Misplaced("`column` takes names and ranges", *at, "column")
            for index, inner in enumerate(options["steps"]):
                if isinstance(inner, Mapping) and "each" in inner:
                    raise Misplaced("one `each` cannot hold another", *at, "steps", index)
                self._take_room(at)
                yield _filled(inner, str(column)), (*at, "steps", index), str(column)

    def _step(self, step: Any, at: Location) -> Any:
        step = self._within(step, at, ("explode", "dedupe"))
        for kind, lists in _STEP_LISTS.items():
            if isinstance(step, dict) and kind in step:
                options = step[kind] = self._within(step[kind], (*at, kind), lists)
                if isinstance(options, dict) and "source" in options:
                    place = (*at, kind, "source")
                    options["source"] = self._within(options["source"], place, _SOURCE_LISTS, _SOURCE_MAPS)
        return step

    def _within(self, section: Any, at: Location, lists: Collection[str] = (), maps: Collection[str] = ()) -> Any:
        """Return a copy of a mapping, with ranges written out in some of its lists and in the keys of some mappings."""
        if not isinstance(section, Mapping):
            return section
        section = dict(section)
        for key in section.keys() & lists:
            section[key] = self._list(section[key], (*at, key))
        for key in section.keys() & maps:
            section[key] = self._keys(section[key], (*at, key))
        return section

    def _list(self, value: Any, at: Location) -> Any:
        if not any(map(self._is_range, listed(value))):
            return value
        return [name for item in listed(value) for name in self._written_out(item, at)]

    def _keys(self, mapping: Any, at: Location) -> Any:
        """Write out the keys of a mapping. A name that is given apart wins over a range that holds it."""
        if not isinstance(mapping, Mapping):
            return mapping
        expanded = {}
        for key, value in mapping.items():
            if not self._is_range(key):
                expanded[key] = value
                continue
            for name in self._written_out(key, (*at, key)):
                if name in expanded and name not in mapping:
                    raise Misplaced(f"{name!r} is in two ranges", *at, key)
                expanded[name] = mapping[name] if name in mapping else _filled(value, name)
                if name not in mapping:
                    self.moves.append(((*at, key), (*at, name), name))
        return expanded

    def _is_range(self, item: Any) -> bool:
        return isinstance(item, str) and item not in self._names and _RANGE.fullmatch(item) is not None

    def _written_out(self, item: Any, at: Location) -> list[Any]:
        if not self._is_range(item):
            return [item]
        names = []
        try:
            for name in names_of(item):
                self._take_room(at)
                names.append(name)
        except ValueError as error:
            raise Misplaced(f"{error}; {range_as_name(item)}", *at) from None
        return names

    def _take_room(self, at: Location) -> None:
        self._room -= 1
        if self._room < 0:
            raise Misplaced(f"the ranges and `each` steps stand for more than the limit of {MOST_NAMES:,} items", *at)


def _filled(value: Any, column: str | None) -> Any:
    """Return a value with a column's name in place of `$column`, in its keys too."""
    if column is None:
        return value
    if isinstance(value, Mapping):
        return {_filled(key, column): _filled(item, column) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, column) for item in value]
    return value.replace(_PLACEHOLDER, column) if isinstance(value, str) else value


def _single_names(data: Mapping[str, Any]) -> set[str]:
    """Return what the steps name where only one column or vocabulary can stand. None of those is a range."""
    names: set[Any] = set()
    sources = data["sources"].values() if isinstance(data.get("sources"), Mapping) else ()
    lists = [section.get("steps") for section in (data, *sources) if isinstance(section, Mapping)]
    for step in (step for steps in lists if isinstance(steps, list) for step in steps):
        for kind, options in step.items() if isinstance(step, Mapping) else ():
            if isinstance(options, Mapping):
                named = options if kind == "derive" else [options.get(key) for key in ("from", "to", "vocabulary")]
                names.update(name for name in named if isinstance(name, str))
    return names
