"""Reading a dataset back. TensorFlow and PyTorch are imported only by the methods that need them.

Example:
    from recordmill.loaders import open_dataset

    for batch in open_dataset("output/quickstart").numpy_batches("train", 32):
        ...
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recordmill.loaders.dataset import Dataset, open_dataset
    from recordmill.loaders.options import Images
    from recordmill.loaders.tokenizer import Tokenizer

__all__ = ["Dataset", "Images", "Tokenizer", "open_dataset"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("recordmill.loaders.dataset"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
