"""`recordmill init` and `preview`."""

import typer

app = typer.Typer()
