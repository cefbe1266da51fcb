"""The `Batch` of rows that passes between steps, with its row errors, hidden columns and type conversions."""
