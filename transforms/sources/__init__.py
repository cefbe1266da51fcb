"""Reading of source files into typed batches.

Before a build: `listing` finds the files, `columns` resolves the columns that the spec uses (with the types from
`peeking` and `widening`), and `tasks` divides the files among the workers.

During a build: the format's `Reader` (see `reader`, `registry` and `formats/`) parses byte ranges into `Rows`, and
`batches` applies the declared types, rejects the bad rows and counts them all.
"""
