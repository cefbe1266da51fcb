"""Ctrl-C and SIGTERM stop the command with one message, wherever they strike.

A `KeyboardInterrupt` alone is not enough. DuckDB, Numba and half-done imports turn it into errors of their own, and
finalizers swallow it. So the signal is also recorded, and whatever error follows it is reported as the stop.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from recordmill.schemas.errors import RecordmillError

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(RecordmillError):
    def __init__(self, received: signal.Signals, outcome: str | None) -> None:
        super().__init__(f"stopped by {received.name}" + (f"; {outcome}" if outcome else ""))
        self.exit_status = 128 + received


class _Interrupt(KeyboardInterrupt):
    """If a plain one passes through `exec`, Python ends by SIGINT whatever status the program then exits with."""


@dataclass
class _State:
    received: signal.Signals | None = None
    interrupts: bool = False
    """Whether a signal raises `KeyboardInterrupt`, or is only recorded."""


_state = _State()


@contextlib.contextmanager
def handling_signals() -> Iterator[None]:
    """Record signals, and act on them once `allow` is called. A second signal ends the process at once."""
    hooks = sys.excepthook, sys.unraisablehook
    handlers = {each: signal.signal(each, _receive) for each in SIGNALS}
    sys.excepthook, sys.unraisablehook = _silent_once_stopping(hooks[0]), _silent_once_stopping(hooks[1])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        with reporting_stop():
            yield
    finally:
        _state.received = None
        sys.excepthook, sys.unraisablehook = hooks
        for each, handler in handlers.items():
            signal.signal(each, handler)


@contextlib.contextmanager
def reporting_stop(outcome: str | None = None) -> Iterator[None]:
    """Raise `Stopped` in place of any error that follows a signal. No signal interrupts what comes after the block."""
    try:
        yield
    except BaseException as error:
        hold()
        succeeded = isinstance(error, SystemExit) and not error.code
        if _state.received is None or succeeded or isinstance(error, Stopped):
            raise
        raise Stopped(_state.received, outcome) from None
    finally:
        hold()


def allow() -> None:
    """Let a signal interrupt from here on, including one that has come already."""
    _state.interrupts = True
    check()


def hold() -> None:
    """Let no first signal interrupt from here on, because the outcome is settled and only clearing up remains."""
    _state.interrupts = False


def check() -> None:
    """Interrupt again if a library swallowed the first `KeyboardInterrupt`."""
    if _state.received and _state.interrupts:
        raise _Interrupt


def _silent_once_stopping(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Extension modules and finalizers print a traceback through these hooks for an error that they cannot pass on."""
    return lambda *arguments: None if _state.received else hook(*arguments)


def _receive(number: int, _: Any) -> None:
    _state.received = signal.Signals(number)
    for each in SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    check()
