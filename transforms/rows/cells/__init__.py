"""The values of a column are converted to the spec's types here."""
