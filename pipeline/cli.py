"""The `recordmill` command."""

import os
import sys

import typer

from recordmill.pipeline.commands import building, drafting, inspecting, reading, versioning
from recordmill.pipeline.commands.console import warn
from recordmill.pipeline.runners.startup import own_process
from recordmill.schemas.errors import RecordmillError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _recordmill() -> None:
    """Turn raw files into sharded TFRecord datasets with one YAML spec.

    Exit status: 0 done or unchanged, 1 failed, 2 bad spec or usage, 3 a check failed and nothing was published.
    """


for family in (building, drafting, inspecting, reading, versioning):
    app.add_typer(family.app)


def main() -> None:
    try:
        with own_process():
            app(prog_name="recordmill")
    except RecordmillError as error:
        warn(str(error), "error")
        sys.exit(error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        warn(f"{error.strerror}: {error.filename}" if error.filename and error.strerror else str(error), "error")
        sys.exit(1)
