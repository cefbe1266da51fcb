"""A text such as `a1..a3` is a range, unless a source has a column of that very name. The source's head tells."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.ranges import ranges_in
from recordmill.schemas.sources import Source
from recordmill.schemas.spec import Origin

_NOT_FOR_HEADERS = ("types", "lists", "date_format", "steps")


def ranges_that_are_names(data: Mapping[str, Any], origin: Origin) -> set[str]:
    """Return the spec's ranges that name a column. A source that cannot be read is left for the plan to report."""
    ranges, found = ranges_in(data), set[str]()
    if not ranges:
        return found
    for source, folder in _sources_with_headers(data, origin):
        # These import the kernels, which most unchanged builds go without.
        from recordmill.transforms.read.listing import list_files
        from recordmill.transforms.read.peeking import peek_columns
        from recordmill.transforms.read.reader import ReadPlan

        with contextlib.suppress(ValidationError, RecordmillError, OSError):
            untyped = {key: value for key, value in source.items() if key not in _NOT_FOR_HEADERS}
            options: Any = TypeAdapter(Source).validate_python(untyped)
            files = list_files(options, folder)
            found |= ranges & peek_columns(ReadPlan(options, names=frozenset(ranges)), files[:1])[0].keys()
    return found


def _sources_with_headers(data: Mapping[str, Any], origin: Origin) -> Iterator[tuple[Mapping[str, Any], str]]:
    steps = data["steps"] if isinstance(data.get("steps"), list) else []
    options = [each for step in steps if isinstance(step, Mapping) for each in step.values()]
    sources = [(data.get("source"), origin.input_folder or origin.folder)]
    named = data["sources"].values() if isinstance(data.get("sources"), Mapping) else ()
    second = [each.get("source") for each in options if isinstance(each, Mapping)]
    sources += [(source, origin.folder) for source in (*named, *second)]
    for source, folder in sources:
        if isinstance(source, Mapping) and not source.get("columns"):
            yield source, folder
