"""The one exchange: rows are brought together by key, in buckets that fit in memory."""
