"""Each source format has its reader here."""
