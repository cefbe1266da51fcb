"""Row accounting: every row is counted where it enters and leaves a stage, and the counts must balance."""
