"""The commands that manage versions."""

import typer

app = typer.Typer()
