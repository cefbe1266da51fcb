"""Migrate the spec of a stored version, so that it serves the values that its release stored."""

from collections.abc import Iterator
from typing import Any

_IMAGE_DEFAULTS = {"encode": "jpeg", "frame": "first", "white": "full", "exif": "apply"}


def has_old_defaults(release: str) -> bool:
    """Return whether a release is from before 0.3.0, which changed many defaults."""
    return release.startswith(("0.1.", "0.2."))


def migrate_spec(data: Any, release: str) -> None:
    """Write the defaults of `release` into a stored spec's data, where today's differ."""
    if not has_old_defaults(release) or not isinstance(data, dict):
        return
    for section in filter(None, (data.get("features"), data.get("feature_lists"))):
        for name, feature in section.items():
            section[name] = ({"type": feature} if isinstance(feature, str) else feature) | {"finite": False}
    for options in _mappings(data):
        for step in _steps(options):
            _migrate_step(step)
        if "format" in options and "date_format" in options:
            options["date_format"] = _accept_any_zone(options["date_format"])


def _migrate_step(step: dict[str, Any]) -> None:
    for kind, options in step.items():
        if kind in ("fill", "bucketize"):
            options["only_null_is_missing"] = True
        elif kind == "load" and options.get("as") == "image":
            step[kind] = _IMAGE_DEFAULTS | options
        elif kind == "tokenize" and options.get("chat"):
            options["tools"] = False
        elif kind in ("derive", "filter", "require"):
            step[kind] = _accept_any_zone(options, only_with="strptime")


def _accept_any_zone(value: Any, only_with: str = "") -> Any:
    """Replace `%Z` with `%*Z`, which also reads abbreviations such as BST, in the strings that contain `only_with`."""
    if isinstance(value, dict):
        return {name: _accept_any_zone(each, only_with) for name, each in value.items()}
    return value.replace("%Z", "%*Z") if isinstance(value, str) and only_with in value.lower() else value


def _steps(options: dict[str, Any]) -> list[dict[str, Any]]:
    steps = options.get("steps")
    return [step for step in steps if isinstance(step, dict)] if isinstance(steps, list) else []


def _mappings(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every mapping in some data, since sources and steps nest."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _mappings(child)
