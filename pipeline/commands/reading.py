"""The commands that read a dataset."""

import typer

app = typer.Typer()
