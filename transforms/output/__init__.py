"""Shards, rejected rows and publishing."""
