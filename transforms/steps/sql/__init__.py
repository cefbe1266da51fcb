"""The `derive`, `filter` and `require` steps, which evaluate SQL expressions with DuckDB."""
