"""Running the command in the test's own process."""

import io
import sys

import pytest

from recordmill.pipeline import cli


@pytest.fixture
def run(monkeypatch, capsys):
    """A function that runs the command, and returns its exit status, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["recordmill", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return (stop.value.code, *capsys.readouterr())

    return run
