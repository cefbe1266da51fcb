"""This package reads pickles, by default without running their code."""
