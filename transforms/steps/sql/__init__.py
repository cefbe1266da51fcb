"""The `derive`, `filter` and `require` steps evaluate SQL expressions."""
