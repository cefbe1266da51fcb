"""Moved to `formats.tables`."""

from recordmill.transforms.sources.formats.tables import family_of as family_of
