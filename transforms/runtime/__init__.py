"""These modules serve a running process: optional dependencies, helper processes, progress and remote errors."""
