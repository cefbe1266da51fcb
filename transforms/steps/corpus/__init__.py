"""The `near_dedupe` and `decontaminate` steps, which drop rows whose text resembles another."""
