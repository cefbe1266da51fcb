"""This package reads comma- and tab-separated values."""
