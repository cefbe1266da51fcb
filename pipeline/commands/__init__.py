"""The commands, a module for each family. Each imports what it needs only when it runs."""
