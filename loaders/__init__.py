"""Reading a dataset back. TensorFlow and PyTorch are imported only by the methods that need them."""

from recordmill.loaders.dataset import Dataset, open_dataset
from recordmill.loaders.options import Images
from recordmill.loaders.tokenizer import Tokenizer

__all__ = ["Dataset", "Images", "Tokenizer", "open_dataset"]
