"""`WriteDataset`, and what it needs to take a PCollection's rows as a source."""
