"""Unpickling that runs no code of the file's choosing.

No NumPy, pandas or Arrow callable is ever handed to the unpickler, since even `numpy.ndarray` can be made to treat
bytes as pointers. Each allowed name maps to a stand-in that only keeps its arguments, or builds plain data from them.
"""

import collections
import datetime
import decimal
import pickle
import re
import zoneinfo
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np

from recordmill.schemas.errors import excerpt

_SAVE_AGAIN = "and save the data with pickle.dump or numpy.savez"
_JOBLIB = f"joblib.dump, whose files are not pickles; load it with joblib.load, {_SAVE_AGAIN}"
_TORCH = (
    f"was written by torch.save, whose files are not plain pickles; load it with torch.load, turn its tensors into "
    f"arrays, {_SAVE_AGAIN}"
)
_BY_FIRST_BYTES = {
    rb"\x78[\x01\x5e\x9c\xda]": f"is zlib data, most likely from {_JOBLIB}",
    rb"\x04\x22\x4d\x18": f"is LZ4 data, most likely from {_JOBLIB}",
    rb"ZF0x": f"was written by {_JOBLIB}",
    rb"PK\x03\x04.{26}[^\0]{0,255}?/data\.pkl": _TORCH,
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _TORCH,
    rb"PK\x03\x04.{26}[^\0]{0,255}?\.npy": "is NumPy's .npz; use `format: npz`",
    rb"PK\x03\x04": "is a zip archive; name the pickles in it with `members`",
    rb"\x93NUMPY": "is NumPy's .npy; read it with `format: files` and a `load` step with `as: npy`",
}
_BY_MODULE = {"scipy.sparse.": "a SciPy sparse matrix", "torch.": "a PyTorch tensor"}


class Refused(Exception):
    """The pickle uses a global that is not allowed. The argument is its name."""


class Stored:
    """A stand-in that records the arguments and state of one pickled object. `value` builds the data from them.

    Defining `__setstate__` also stops a pickle from altering the class.
    """

    build: ClassVar[Callable[..., Any]]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Stored":
        stored = super().__new__(cls)
        stored.arguments = arguments
        return stored

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @cached_property
    def value(self) -> Any:
        return type(self).build(self)


def stand_in(build: Callable[[Stored], Any] = lambda stored: stored) -> type[Stored]:
    """Return a stand-in class whose `value` is the result of `build`."""
    return type("Stored", (Stored,), {"build": build})


class Disallowed(Stored):
    """A stand-in for a disallowed global and everything made from it. Reading its value raises `Refused`."""

    name: ClassVar[str]

    def __new__(cls, *_: Any, **__: Any) -> "Disallowed":
        return object.__new__(cls)

    def _refuse(self) -> NoReturn:
        raise Refused(self.name)

    def _ignore(self, *_: Any) -> None:
        """Discard the state or the items that a pickle gives the object."""

    value = arguments = state = property(_refuse)
    __setstate__ = __setitem__ = append = extend = add = _ignore  # type: ignore[assignment]


def resolve(value: Any) -> Any:
    """Return the value of a stand-in, and anything else unchanged. Raise `Refused` for a disallowed one."""
    if isinstance(value, type) and issubclass(value, Disallowed):
        raise Refused(value.name)
    return value.value if isinstance(value, Stored) else value


class Function:
    """A wrapper that stops a pickle from altering a callable."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> NoReturn:
        raise pickle.UnpicklingError("it sets attributes of a function")


def instance_of(kind: Any, *_: Any) -> Stored:
    """Return an empty instance of a stand-in class. This replaces the helpers that a pickle calls to make one."""
    if not (isinstance(kind, type) and issubclass(kind, Stored)):
        raise pickle.UnpicklingError("it makes an instance of something that is no class")
    return kind()


def _bytes(data: Any) -> Any:
    """Return text as bytes, and anything else unchanged.

    Python 2's `str` arrives as text, with surrogates for the bytes that are not UTF-8.
    """
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _dtype(stored: Stored) -> np.dtype[Any]:
    """Rebuild a NumPy dtype from its pickled arguments and state."""
    name, state = str(stored.arguments[0]), stored.state
    order, shaped, names, fields = state[1:5]
    if shaped:
        return np.dtype((resolve(shaped[0]), shaped[1]))
    if names:
        formats, offsets = [resolve(fields[field][0]) for field in names], [fields[field][1] for field in names]
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": state[5]})
    if name[0] in "Mm":
        unit, count = state[8][1][:2]
        name += "" if _bytes(unit) == b"generic" else f"[{count}{_bytes(unit).decode()}]"
    return np.dtype("O" if name[0] == "O" else order + name)


def _array(stored: Stored) -> np.ndarray:
    shape, kind, fortran_order, data = stored.state[-4:]
    dtype = resolve(kind)
    if not dtype.hasobject:
        return _from_buffer(data, dtype, shape, "F" if fortran_order else "C")
    if dtype.names:
        return np.fromiter((dict(zip(dtype.names, row, strict=True)) for row in data), object, len(data)).reshape(shape)
    return np.fromiter(data, object, len(data)).reshape(shape)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    dtype = resolve(dtype)
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise pickle.UnpicklingError("it gives bytes for an array of objects")
    flat = np.frombuffer(_bytes(data), dtype) if dtype.itemsize else np.zeros(shape, f"{dtype.kind}1")
    return flat.reshape(shape).transpose(axes) if order == "K" and axes else flat.reshape(shape, order=order)


def _scalar(dtype: Any, data: Any) -> Any:
    return plain_scalar(_from_buffer(data, dtype, (), "C")[()])


def plain_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python value, if Python can hold it."""
    if value.dtype.kind not in "Mm":
        return value.item()
    micros = value.astype(f"{value.dtype.kind}8[us]")
    is_finer = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
    has_wrapped = not is_finer and micros.astype(value.dtype).tobytes() != value.tobytes()
    # `item` returns a bare number for a time that Python cannot hold. Keep the NumPy scalar, which rejects its row.
    return value if has_wrapped or isinstance(micros.item(), int) else micros.item()


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    """Encode text as Latin-1, which is how protocols up to 2 spell bytes. Any other codec would import a module."""
    if encoding not in ("latin1", "latin-1"):
        raise Refused("_codecs.encode")
    return text.encode("latin1")


def _byte_string(data: Any = b"", *encoding: str) -> bytes:
    return _latin1(data, *encoding) if encoding else bytes(memoryview(_bytes(data)))


def _date_maker(kind: type) -> Function:
    return Function(lambda *arguments: kind(*(_bytes(resolve(byte_range)) for byte_range in arguments)))


def _zone(name: str, *_: Any) -> datetime.tzinfo:
    return zoneinfo.ZoneInfo(name)


def _pytz_zone(name: str, offset: int | None = None, *_: Any) -> datetime.tzinfo:
    return _zone(name) if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))


_ZONE_INFO = stand_in()


def _getattr(owner: Any, name: Any) -> Function:
    """Stand in for `getattr`, and allow only the attribute by which the standard library pickles a time zone."""
    if owner is not _ZONE_INFO or name != "_unpickle":
        raise Refused("builtins.getattr")
    return Function(_zone)


_ARRAY = stand_in(_array)
_CORES = ("core", "_core")
PLAIN: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": Function(kind) for kind in (bool, dict, float, frozenset, int, list, set, tuple)},
    "builtins.str": stand_in(),
    "builtins.object": stand_in(),
    "builtins.slice": Function(slice),
    "builtins.bytes": Function(_byte_string),
    "builtins.bytearray": Function(_byte_string),
    "builtins.getattr": Function(_getattr),
    "_codecs.encode": Function(_latin1),
    "copyreg._reconstructor": Function(instance_of),
    "collections.OrderedDict": Function(collections.OrderedDict),
    "collections.defaultdict": Function(lambda *_: {}),
    "collections.Counter": Function(collections.Counter),
    "collections.deque": Function(collections.deque),
    "decimal.Decimal": Function(decimal.Decimal),
    **{f"datetime.{name}": _date_maker(getattr(datetime, name)) for name in ("date", "datetime", "time", "timedelta")},
    "datetime.timezone": Function(datetime.timezone),
    "zoneinfo.ZoneInfo": _ZONE_INFO,
    "pytz._UTC": Function(lambda: datetime.UTC),
    "pytz._p": Function(_pytz_zone),
    "pytz.FixedOffset": Function(lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes))),
    "numpy.dtype": stand_in(_dtype),
    "numpy._core._internal._convert_to_stringdtype_kwargs": stand_in(lambda _: np.dtype(object)),
    "numpy.ndarray": _ARRAY,
    "numpy.matrix": _ARRAY,
    "numpy.recarray": _ARRAY,
    "numpy.rec.recarray": _ARRAY,
    **{f"numpy.{core}.multiarray._reconstruct": Function(instance_of) for core in _CORES},
    **{f"numpy.{core}.multiarray.scalar": Function(_scalar) for core in _CORES},
    **{f"numpy.{core}.numeric._frombuffer": Function(_from_buffer) for core in _CORES},
}
"""The allowed globals for built-in and NumPy data, with their stand-ins."""
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg", "unicode": "str", "long": "int"}


class SafeUnpickler(pickle.Unpickler):
    """An unpickler that loads only the `allowed` globals.

    Any other raises `Refused` at once or, if the dict `disallowed` is given to record it in, only when its value is
    read.
    """

    def __init__(
        self, stream: Any, allowed: dict[str, Any], disallowed: dict[str, type[Disallowed]] | None = None
    ) -> None:
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self.allowed, self.disallowed = allowed, disallowed

    def find_class(self, module: str, name: str) -> Any:
        known = f"{_PYTHON_2.get(module, module)}.{_PYTHON_2.get(name, name)}"
        if known in self.allowed and "." not in name:
            return self.allowed[known]
        check_module(module)
        full_name = f"{module}.{name}"
        if self.disallowed is None:
            raise Refused(full_name)
        if full_name not in self.disallowed:
            self.disallowed[full_name] = type("Disallowed", (Disallowed,), {"name": full_name})
        return self.disallowed[full_name]


class OtherFormat(Exception):
    """The file is in another format, which no unpickler can read. The message goes after the file's name."""


def check_head(head: bytes) -> None:
    """Raise `OtherFormat` if a file starts like a format that is often mistaken for a pickle."""
    for pattern, message in _BY_FIRST_BYTES.items():
        if re.match(pattern, head, re.DOTALL):
            raise OtherFormat(message)


def check_module(module: str) -> None:
    """Raise `OtherFormat` for the module of joblib's array marker, which raw array bytes follow."""
    if module.endswith(("joblib.numpy_pickle", "joblib.numpy_pickle_compat")):
        raise OtherFormat(f"was written by {_JOBLIB}")


def explain_refusal(name: str) -> str:
    """Return the error message for a disallowed global, with what the user can do."""
    trust = "to run the file's code, if you trust it, set `trusted: true`"
    for prefix, kind in _BY_MODULE.items():
        if name.startswith(prefix):
            return (
                f"the pickle holds {kind} ({excerpt(name, 200)}), which is not read safely; "
                f"save it as a NumPy array or, {trust}"
            )
    return (
        f"the pickle asks for {excerpt(name, 200)}, which is not among the plain, NumPy and pandas types that are "
        f"read safely; {trust}"
    )
