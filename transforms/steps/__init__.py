"""Each step of a spec turns batches into batches, and describes itself to the planner."""
