"""The `resample` step drops or repeats rows, so that the values of a column have given shares."""
