"""The `recordmill` command."""

import sys
from typing import Annotated

import typer

from recordmill.pipeline.commands import build, draft, inspect, records, serving, versions
from recordmill.pipeline.commands.console import discard_stdout, echo, warn
from recordmill.pipeline.runners.startup import own_process
from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import release
from recordmill.transforms.runtime import interrupts

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"recordmill {release()}")
        raise typer.Exit


@app.callback()
def _recordmill(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the release and exit.")
    ] = False,
) -> None:
    """Turn raw files into sharded TFRecord datasets with one YAML spec.

    Exit status: 0 done or unchanged, 1 failed, 2 bad spec or usage, 3 a check failed and nothing was published.
    """
    if context.invoked_subcommand != "build":  # `build` unblocks signals itself, once it can report a stop as JSON.
        interrupts.allow()


for commands in (build.app, draft.app, inspect.app, records.app, serving.app, versions.app):
    app.add_typer(commands)


def main() -> None:
    """Run the command line, and turn expected errors into a message and an exit status."""
    try:
        with own_process(), interrupts.handle_signals():
            try:
                typer.main.get_command(app)(prog_name="recordmill")  # Calling `app` would replace sys.excepthook.
            finally:
                _flush_stdout()
    except RecordmillError as error:
        warn(str(error), "error")
        sys.exit(error.exit_status)
    except BrokenPipeError:
        discard_stdout()
    except OSError as error:
        warn(f"{error.strerror}: {error.filename}" if error.filename and error.strerror else str(error), "error")
        sys.exit(1)


def _flush_stdout() -> None:
    """Flush standard output now. Left to the interpreter's exit, a full disk would give exit status 120."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()
    except OSError:
        discard_stdout()
        raise
