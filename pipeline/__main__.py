"""`python -m recordmill.pipeline` is the `recordmill` command."""

from recordmill.pipeline.cli import main

main()
