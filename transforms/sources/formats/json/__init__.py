"""The `jsonl` and `json` formats.

`lines` and `array` cut a file into the texts of rows, `objects` and `scanner` parse those, and `rows`, `keys` and
`columns` turn them into Arrow columns.
"""
