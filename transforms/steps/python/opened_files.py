"""Find the local files that a `python` step's file reads while it loads."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_recordings: list["OpenedFiles"] = []
_MAX_NAMES, _MAX_NAME_LENGTH = 10_000, 4096
"""Limits on the recorded strings. Code that parses a large table passes many around, and each costs system calls."""


@dataclass
class OpenedFiles:
    """The files and modules that were used while a user's file ran."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    """The names of the user's own modules that were imported."""
    named: set[str] = field(default_factory=set)
    """The strings and paths that the user's code holds, passes to a function or gets from one."""

    def trace(self, frame: FrameType, event: str, result: Any) -> Any:
        """Record the strings in the user's own calls. It is a trace function for `sys.settrace`."""
        if len(self.named) > _MAX_NAMES:
            sys.settrace(None)
        elif event == "return":
            self._record_names([result])
        elif event == "call":
            is_user_code, caller = _is_user_code(frame.f_code.co_filename), frame.f_back
            if not (is_user_code or (caller and _is_user_code(caller.f_code.co_filename))):
                return None
            self._record_names(
                [*frame.f_locals.values(), *(_strings_in(frame.f_code.co_consts) if is_user_code else ())]
            )
            frame.f_trace_lines = False
        return self.trace

    def _record_names(self, values: Iterable[object]) -> None:
        for value in values:
            if issubclass(type(value), str | PurePath):
                with contextlib.suppress(AttributeError):  # A path whose constructor is still running.
                    self.named.add(str(value)[:_MAX_NAME_LENGTH])

    def inputs(self, code: CodeType, module: ModuleType) -> list[str]:
        """Return the files that a module depends on, given its code, apart from installed packages.

        Libraries such as Arrow open files without Python, so a file that the code names counts too.
        """
        folders = os.getcwd(), os.path.dirname(code.co_filename)
        names = {*self.named, *_strings_in(code.co_consts)}
        names |= {name.lstrip("/") for name in names}  # As in f"{HERE}/table.parquet".
        named = (os.path.join(folder, name) for name in names for folder in folders)
        used = {*self.modules, *map(_module_name, vars(module).values())}
        paths = {os.path.abspath(path) for path in (*self.read, *named, *map(_file_of, used))} - self.written
        return sorted(path for path in paths - {code.co_filename} if _is_user_file(path))


@contextlib.contextmanager
def record_opened_files() -> Iterator[OpenedFiles]:
    """Record the files that Python opens, and the modules that it imports, while the block runs."""
    _add_hook()
    _system_folders()  # It imports, which must not happen while a call is traced.
    before, opened = set(sys.modules), OpenedFiles()
    _recordings.append(opened)
    tracer = sys.gettrace()
    sys.settrace(opened.trace)
    try:
        yield opened
    finally:
        sys.settrace(tracer)
        _recordings.pop()
        files = {name: _file_of(name) for name in set(sys.modules) - before}
        opened.modules = {name for name, file in files.items() if file.endswith(".py") and _is_user_file(file)}


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        for opened in _recordings:
            files = opened.written if arguments[2] & (os.O_WRONLY | os.O_CREAT) else opened.read
            files.add(os.path.abspath(os.fsdecode(arguments[0])))


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)


def _module_name(value: object) -> str:
    """Return the name of a module, or of the one that defines a function or a class."""
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, FunctionType | type) else ""


def _file_of(module: str) -> str:
    found = sys.modules.get(module)
    return (vars(found).get("__file__") if isinstance(found, ModuleType) else None) or ""


@functools.cache
def _is_user_code(file: str) -> bool:
    return not file.startswith("<") and not os.path.realpath(file).startswith(_system_folders())


def _is_user_file(path: str) -> bool:
    """Return whether a path is a file of the user's, and not of Python, a package or the system."""
    return (
        not path.endswith(".pyc") and os.path.isfile(path) and not os.path.realpath(path).startswith(_system_folders())
    )


@functools.cache
def _system_folders() -> tuple[str, ...]:
    """Return the folders of Python, the installed packages, recordmill itself and the kernel's files."""
    own = (find_spec(f"recordmill.{name}") for name in ("schemas", "transforms", "loaders", "pipeline"))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [*(os.path.dirname(package.origin) for package in own if package and package.origin), "/proc", "/sys"]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
