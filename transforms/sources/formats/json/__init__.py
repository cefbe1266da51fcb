"""The `jsonl` and `json` formats.

`lines` and `array` cut a file into the texts of rows, `objects` parses those with `kernels/json_scanner.py`, and
`rows`, `keys` and `columns` turn them into Arrow columns.
"""
