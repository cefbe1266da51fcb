"""The `pack` step joins rows into sequences of one length."""
