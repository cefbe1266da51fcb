"""The planner turns a spec into what a build will do, and checks it before any work starts."""
