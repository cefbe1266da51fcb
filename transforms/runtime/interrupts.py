"""Handling of Ctrl-C and SIGTERM, so that a command stops with one message wherever the signal arrives.

A `KeyboardInterrupt` alone is not enough. DuckDB, Numba and half-finished imports turn it into errors of their own, and
finalizers swallow it. So the signal is also recorded, and any error that follows it is reported as `Stopped`.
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
    """The command was stopped by a signal."""

    def __init__(self, received: signal.Signals, outcome: str | None) -> None:
        super().__init__(f"stopped by {received.name}" + (f"; {outcome}" if outcome else ""))
        self.exit_status = 128 + received


class _Interrupt(KeyboardInterrupt):
    """A subclass, since Python exits by SIGINT, whatever the status, once a plain one has passed through `exec`."""


@dataclass
class _State:
    received: signal.Signals | None = None
    interrupts: bool = False
    """Whether a signal raises `KeyboardInterrupt`, or is only recorded."""


_state = _State()


@contextlib.contextmanager
def handle_signals() -> Iterator[None]:
    """Install the signal handlers for the duration of the block.

    A first signal is only recorded until `allow` is called. A second one ends the process at once.
    """
    hooks = sys.excepthook, sys.unraisablehook
    handlers = {each: signal.signal(each, _on_signal) for each in SIGNALS}
    sys.excepthook, sys.unraisablehook = _mute_after_signal(hooks[0]), _mute_after_signal(hooks[1])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        with report_stop():
            yield
    finally:
        _state.received = None
        sys.excepthook, sys.unraisablehook = hooks
        for each, handler in handlers.items():
            signal.signal(each, handler)


@contextlib.contextmanager
def report_stop(outcome: str | None = None) -> Iterator[None]:
    """Raise `Stopped` in place of any error that follows a signal, and call `hold` at the end of the block.

    Args:
        outcome: Text to add to the message, to say what state the work was left in.
    """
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
    """Let signals raise `KeyboardInterrupt` from now on, including one that has already arrived."""
    _state.interrupts = True
    check()


def hold() -> None:
    """Only record a first signal from now on. Call it once the outcome is decided and only cleanup remains."""
    _state.interrupts = False


def check() -> None:
    """Raise `KeyboardInterrupt` again if a library swallowed the first one."""
    if _state.received and _state.interrupts:
        raise _Interrupt


def _mute_after_signal(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an exception hook so that it prints nothing after a signal.

    Extension modules and finalizers use these hooks to print a traceback for an error that they cannot propagate.
    """
    return lambda *arguments: None if _state.received else hook(*arguments)


def _on_signal(number: int, _: Any) -> None:
    _state.received = signal.Signals(number)
    for each in SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    check()
