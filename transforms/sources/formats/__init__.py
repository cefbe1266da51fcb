"""The readers of the source formats, and the code that they share."""
