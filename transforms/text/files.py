"""Re-exports for modules that still import from here."""

from recordmill.transforms.text.given import check_distinct, given_vocabulary, tokens_of_lines
from recordmill.transforms.text.vocabulary_files import load_vocabulary, save_vocabulary

__all__ = ["check_distinct", "given_vocabulary", "load_vocabulary", "save_vocabulary", "tokens_of_lines"]
