"""Load and call the function of a `python` step. Helper processes import this module, so it imports little."""

import contextlib
import hashlib
import sys
import threading
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import RecordmillError, SpecError, unknown
from recordmill.transforms.steps.python.opened_files import record_opened_files

ROW = "_row"
"""The column that ties each row of the function's result to the row that it came from."""
_PROBES = 8

_modules: dict[tuple[str, bytes], tuple[str, types.ModuleType]] = {}
"""For each file's path and content: the digest of the files that it opened when it last ran, and its module."""
_user_modules: set[str] = set()
"""The user's modules that those files imported. They are imported again whenever one of the files runs."""
_importing = threading.Lock()


@dataclass(frozen=True)
class UserFunction:
    """A function in a user's file. It holds the file's source, so that it can be pickled and run on any worker."""

    file: str
    """The file as the spec names it."""
    path: str
    source: bytes
    name: str
    opened: str | None = None
    """The result of `digest_opened_files`. If it changes, a worker that outlives a build runs the file again."""

    def __post_init__(self) -> None:
        if self.opened is None and (self.path, self.source) in _modules:
            object.__setattr__(self, "opened", _modules[self.path, self.source][0])

    def load(self) -> Callable[[pa.RecordBatch], Any]:
        """Return the function. Its file runs once in each process."""
        with _importing:
            key = self.path, self.source
            if key not in _modules or self.opened not in (None, _modules[key][0]):
                _modules[key] = self.opened or "", self._run_file()[0]
        namespace = vars(_modules[key][1])
        if not callable(namespace.get(self.name)):
            functions = [name for name, value in namespace.items() if isinstance(value, types.FunctionType)]
            raise SpecError(f"{self.file}: {unknown('function', self.name, functions)}")
        return namespace[self.name]

    def call(self, batch: pa.RecordBatch) -> pa.Table:
        """Call the function, and check that it returns a valid table."""
        function = self.load()
        try:
            result = function(batch)
        except (Exception, SystemExit) as error:
            raise RecordmillError(self._describe_exception(error)) from None
        if not isinstance(result, pa.RecordBatch | pa.Table):
            given = "nothing" if result is None else f"a {type(result).__name__}"
            raise self.error(f"returned {given}; it must return a pyarrow.RecordBatch or Table")
        for index, name in enumerate(result.column_names):
            if name in result.column_names[:index]:
                raise self.error(f"returned two columns named {name!r}; to replace a column, use set_column")
        try:
            result.validate(full=True)
        except pa.ArrowException as error:
            raise self.error(f"returned an invalid batch: {error}") from None
        return pa.table(result)

    def error(self, problem: str) -> RecordmillError:
        return RecordmillError(f"{self.file}: {self.name} {problem}")

    def digest_opened_files(self) -> str:
        """Run the file again, and return a hash of the local files that it opens or imports, or "" for none."""
        with _importing:
            module, paths = self._run_file()
            digest = hashlib.sha256()
            for path in paths:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            _modules[self.path, self.source] = digest.hexdigest() if paths else "", module
            return _modules[self.path, self.source][0]

    def _run_file(self) -> tuple[types.ModuleType, list[str]]:
        """Return the file's module, and the paths of the files that it read."""
        while _user_modules:
            sys.modules.pop(_user_modules.pop(), None)
        module = types.ModuleType(f"recordmill_step_{hashlib.sha256(self.source).hexdigest()[:16]}")
        module.__file__ = self.path
        sys.modules[module.__name__] = module  # dataclasses and pickle look for it there.
        try:
            with record_opened_files() as opened:
                code = compile(self.source, self.path, "exec", dont_inherit=True)
                exec(code, vars(module))
        except (Exception, SystemExit) as error:
            raise SpecError(self._describe_exception(error)) from None
        finally:
            _user_modules.update(opened.modules)
        return module, opened.inputs(code, module)

    def _describe_exception(self, error: BaseException) -> str:
        """Describe the exception, with the last line of the user's file that it passed through."""
        frames = traceback.walk_tb(error.__traceback__)
        locations = [f", line {n}, in {f.f_code.co_name}" for f, n in frames if f.f_code.co_filename == self.path]
        location, message = locations[-1] if locations else f", calling {self.name}", str(error)
        if isinstance(error, SyntaxError) and not locations:
            location, message = f", line {error.lineno or 1}", error.msg
        return f"{self.file}{location}: {type(error).__name__}{': ' if message else ''}{message}"


def apply_function(function: UserFunction, batch: pa.RecordBatch) -> pa.Table:
    """Call the function on a batch whose `ROW` counts from 0. In the result, `ROW` gives each row's parent."""
    result = function.call(batch)
    if ROW in result.column_names or not len(result):
        return _check_parents(function, result, len(batch))
    if _is_row_for_row(function, batch, result):
        return result.append_column(ROW, batch[ROW])
    # Only a call for each row shows which results belong to it.
    results = [(row, function.call(batch.slice(row, 1))) for row in range(len(batch))]
    tables = [table.append_column(ROW, pa.array(np.full(len(table), row))) for row, table in results if len(table)]
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables else result[:0]
    except pa.ArrowException as error:
        raise function.error(f"returned columns whose types differ from row to row: {error}") from None


def _is_row_for_row(function: UserFunction, batch: pa.RecordBatch, result: pa.Table) -> bool:
    """Return whether each input row became the result's row of the same index.

    Dropped and added rows can cancel out in the count, so a few rows are also tried alone.
    """
    if len(result) != len(batch):
        return False
    probes = np.unique(np.linspace(0, len(batch) - 1, _PROBES).astype(int)).tolist()
    return all(_tables_equal(function.call(batch.slice(row, 1)), result[row : row + 1]) for row in probes)


def _check_parents(function: UserFunction, result: pa.Table, rows: int) -> pa.Table:
    if len(result):
        parents = result[ROW]
        if not pa.types.is_integer(parents.type) or not np.isin(parents.to_numpy(), np.arange(rows)).all():
            raise function.error(f"changed the values of `{ROW}`; give each row the `{ROW}` of the row it came from")
    return result


def _tables_equal(left: pa.Table, right: pa.Table) -> bool:
    return left.equals(right) or (len(left) == 1 and repr(left.to_pylist()) == repr(right.to_pylist()))
