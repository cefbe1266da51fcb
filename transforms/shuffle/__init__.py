"""The shuffle: a sample sort that brings rows together by key, in buckets that fit in memory.

Senders write sorted runs and sample their keys (`runs.py`). The samples give the buckets' bounds, at which every run is
cut into slices (`slices.py`). Receivers gather the slices of each bucket (`buckets.py`).
"""
