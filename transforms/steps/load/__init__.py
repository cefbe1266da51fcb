"""The `load` step, which reads and decodes the files that a column names."""
