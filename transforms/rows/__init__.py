"""The `Batch` of rows that steps exchange, with its row errors, hidden columns and type conversions."""
