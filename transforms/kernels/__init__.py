"""Compiled building blocks that several stages share."""
