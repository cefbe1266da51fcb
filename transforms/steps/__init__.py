"""The steps of a spec. Each turns batches into batches, and declares its columns to the planner."""
