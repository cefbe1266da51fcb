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
from types import CodeType, FunctionType, ModuleType
from typing import Any

_recordings: list["Opened"] = []


@dataclass
class Opened:
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    """The names of the user's own modules that were imported."""

    def inputs(self, code: CodeType, module: ModuleType) -> list[str]:
        """Return the files that a module depends on, given its code, apart from installed packages.

        Libraries such as Arrow open files without Python, so a name in the top-level code counts too.
        """
        folders = os.getcwd(), os.path.dirname(code.co_filename)
        named = (os.path.join(folder, name) for name in _texts(code.co_consts) for folder in folders)
        used = {*self.modules, *map(_module_name, vars(module).values())}
        paths = {os.path.abspath(path) for path in (*self.read, *named, *map(_file_of, used))} - self.written
        return sorted(path for path in paths - {code.co_filename} if _is_own(path))


@contextlib.contextmanager
def recording() -> Iterator[Opened]:
    """Record the files that Python opens, and the modules that it imports, while the block runs."""
    _add_hook()
    before, opened = set(sys.modules), Opened()
    _recordings.append(opened)
    try:
        yield opened
    finally:
        _recordings.pop()
        files = {name: _file_of(name) for name in set(sys.modules) - before}
        opened.modules = {name for name, file in files.items() if file.endswith(".py") and _is_own(file)}


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        for opened in _recordings:
            files = opened.written if arguments[2] & (os.O_WRONLY | os.O_CREAT) else opened.read
            files.add(os.path.abspath(os.fsdecode(arguments[0])))


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _texts(constant)


def _module_name(value: object) -> str:
    """Return the name of a module, or of the one that defines a function or a class."""
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, FunctionType | type) else ""


def _file_of(module: str) -> str:
    found = sys.modules.get(module)
    return (vars(found).get("__file__") if isinstance(found, ModuleType) else None) or ""


def _is_own(path: str) -> bool:
    """Return whether a path is a file of the user's, and not of Python, a package or the system."""
    return not path.endswith(".pyc") and os.path.isfile(path) and not os.path.realpath(path).startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    own = (find_spec(f"recordmill.{name}") for name in ("schemas", "transforms", "loaders", "pipeline"))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [*(os.path.dirname(package.origin) for package in own if package and package.origin), "/proc", "/sys"]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
