"""Process-level support: optional dependencies, signals, helper processes, progress and remote errors."""
