"""The function of a `python` step is called here. Helper processes import this module, so it imports little."""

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
from recordmill.transforms.steps.python.opened_files import recording

ROW = "_row"
"""The column that ties each row of the function's result to the row that it came from."""
_PROBES = 8

_modules: dict[tuple[str, bytes], tuple[str, types.ModuleType]] = {}
"""By a file's path and content: the digest of the files that it opened when it last ran, and its module."""
_own_modules: set[str] = set()
"""The user's modules that those files imported. They are imported afresh whenever one of the files runs."""
_importing = threading.Lock()


@dataclass(frozen=True)
class UserFunction:
    file: str
    """As the spec spells it."""
    path: str
    source: bytes
    name: str
    opened: str | None = None
    """The result of `digest_opened_files`, by which a worker that outlives a build knows to run the file again."""

    def __post_init__(self) -> None:
        if self.opened is None and (self.path, self.source) in _modules:
            object.__setattr__(self, "opened", _modules[self.path, self.source][0])

    def load(self) -> Callable[[pa.RecordBatch], Any]:
        """Return the function. Its file runs once in each process."""
        with _importing:
            key = self.path, self.source
            if key not in _modules or self.opened not in (None, _modules[key][0]):
                _modules[key] = self.opened or "", self._run_file()[0]
        members = vars(_modules[key][1])
        if not callable(members.get(self.name)):
            functions = [name for name, member in members.items() if isinstance(member, types.FunctionType)]
            raise SpecError(f"{self.file}: {unknown('function', self.name, functions)}")
        return members[self.name]

    def call(self, batch: pa.RecordBatch) -> pa.Table:
        function = self.load()
        try:
            result = function(batch)
        except (Exception, SystemExit) as error:
            raise RecordmillError(self._describe(error)) from None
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
        """Run the file afresh, and hash the local files that it opens or imports as it loads. It is empty for none."""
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
        while _own_modules:
            sys.modules.pop(_own_modules.pop(), None)
        module = types.ModuleType(f"recordmill_step_{hashlib.sha256(self.source).hexdigest()[:16]}")
        module.__file__ = self.path
        sys.modules[module.__name__] = module  # dataclasses and pickle look for it there.
        try:
            with recording() as opened:
                code = compile(self.source, self.path, "exec", dont_inherit=True)
                exec(code, vars(module))
        except (Exception, SystemExit) as error:
            raise SpecError(self._describe(error)) from None
        finally:
            _own_modules.update(opened.modules)
        return module, opened.inputs(code, module)

    def _describe(self, error: BaseException) -> str:
        """Describe the exception, with the last line of the user's file that it passed through."""
        frames = traceback.walk_tb(error.__traceback__)
        places = [f", line {n}, in {f.f_code.co_name}" for f, n in frames if f.f_code.co_filename == self.path]
        place, message = places[-1] if places else f", calling {self.name}", str(error)
        if isinstance(error, SyntaxError) and not places:
            place, message = f", line {error.lineno or 1}", error.msg
        return f"{self.file}{place}: {type(error).__name__}{': ' if message else ''}{message}"


def apply_function(function: UserFunction, batch: pa.RecordBatch) -> pa.Table:
    """Call the function on a batch whose `ROW` counts from 0. In the result, `ROW` gives each row's parent."""
    result = function.call(batch)
    if ROW in result.column_names or not len(result):
        return _checked(function, result, len(batch))
    probes = np.unique(np.linspace(0, len(batch) - 1, _PROBES).astype(int)).tolist()
    # Rows that were dropped and added can make up the same count, so a few are tried alone.
    if len(result) == len(batch) and all(
        _same(function.call(batch.slice(at, 1)), result[at : at + 1]) for at in probes
    ):
        return result.append_column(ROW, batch[ROW])
    results = [(row, function.call(batch.slice(row, 1))) for row in range(len(batch))]
    tables = [table.append_column(ROW, pa.array(np.full(len(table), row))) for row, table in results if len(table)]
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables else result[:0]
    except pa.ArrowException as error:
        raise function.error(f"returned columns whose types differ from row to row: {error}") from None


def _checked(function: UserFunction, result: pa.Table, rows: int) -> pa.Table:
    if len(result):
        parents = result[ROW]
        if not pa.types.is_integer(parents.type) or not np.isin(parents.to_numpy(), np.arange(rows)).all():
            raise function.error(f"changed the values of `{ROW}`; give each row the `{ROW}` of the row it came from")
    return result


def _same(left: pa.Table, right: pa.Table) -> bool:
    return left.equals(right) or (len(left) == 1 and repr(left.to_pylist()) == repr(right.to_pylist()))
