"""The entry point of the `recordmill` command and of `python -m recordmill.pipeline`."""

import signal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    """Run the command. Signals are deferred while it imports its modules, and ignored while the interpreter exits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    from recordmill.pipeline import cli

    try:
        cli.main()
    finally:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)


if __name__ == "__main__":
    main()
