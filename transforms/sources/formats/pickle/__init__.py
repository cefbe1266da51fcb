"""The `pickle` format, read by default without running the file's code. Start at `reader.py`.

A *dump* is one pickled object; a file may hold several, one after another.
"""
