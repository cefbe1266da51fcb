"""Moved to `listing`."""

from recordmill.transforms.sources.listing import refuse_delta_tables as refuse_delta_tables
