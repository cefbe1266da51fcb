"""The steps that the planner adds to those of the spec."""
