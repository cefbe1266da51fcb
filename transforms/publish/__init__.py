"""A finished build is checked, described and made current here."""
