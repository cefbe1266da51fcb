"""The one exchange brings rows together by key, in buckets that fit in memory."""
