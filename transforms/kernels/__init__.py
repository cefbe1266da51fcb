"""This package holds the compiled building blocks that several stages share."""
