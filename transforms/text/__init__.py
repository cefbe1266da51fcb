"""Tokenizers, vocabularies, and the conversion of text to token ids."""
