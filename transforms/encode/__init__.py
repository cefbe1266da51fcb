"""Batches to framed Example and SequenceExample records."""
