"""The `csv` and `tsv` formats. Start at `reader.py`."""
