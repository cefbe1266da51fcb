"""Files on a local disk or an object store are listed, read and written here."""
