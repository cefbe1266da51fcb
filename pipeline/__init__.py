"""Running a build: the `build` function, the runners and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recordmill.pipeline.launcher import BuildResult, build

__all__ = ["BuildResult", "build"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("recordmill.pipeline.launcher"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
