"""A build's stages are here. `WriteDataset` is imported on first use, so that the plain functions need no Beam."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recordmill.transforms.beam.write_dataset import WriteDataset

__all__ = ["WriteDataset"]


def __getattr__(name: str) -> Any:
    if name == "WriteDataset":
        return import_module("recordmill.transforms.beam.write_dataset").WriteDataset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
