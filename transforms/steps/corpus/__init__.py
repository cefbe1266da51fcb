"""These steps drop the rows whose text is too like another: `near_dedupe` and `decontaminate`."""
