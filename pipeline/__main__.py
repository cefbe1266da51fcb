"""The `recordmill` command starts here, as does `python -m recordmill.pipeline`."""

import signal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    """Run the command. A signal during its imports waits for it, and one during the interpreter's exit is too late."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    from recordmill.pipeline import cli

    try:
        cli.main()
    finally:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)


if __name__ == "__main__":
    main()
