"""The commands that show a dataset."""

import typer

app = typer.Typer()
