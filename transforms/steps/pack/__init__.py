"""The `pack` step, which joins rows into sequences of one length."""
