"""This module unpickles a file without running any code of the file's choosing.

No NumPy, pandas or Arrow callable is ever handed to the unpickler, since even `numpy.ndarray` can be made to treat
bytes as pointers. Each allowed name maps to a stand-in that only keeps its arguments, or builds plain data from them.
"""

import collections
import datetime
import decimal
import pickle
import zoneinfo
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np

from recordmill.transforms.sources.formats.pickle.foreign import check_module


class Refused(Exception):
    """The pickle asks for a global that is not allowed. The argument is its name."""


class Stored:
    """This keeps what a pickle says about one object. Its `__setstate__` also stops a pickle altering the class."""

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
    return type("Stored", (Stored,), {"build": build})


class Foreign(Stored):
    """This stands for a global that is not allowed, and for all that is made of it. To look at it is `Refused`."""

    name: ClassVar[str]

    def __new__(cls, *_: Any, **__: Any) -> "Foreign":
        return object.__new__(cls)

    def _refuse(self) -> NoReturn:
        raise Refused(self.name)

    def _ignore(self, *_: Any) -> None:
        """Take the state or the items that a pickle gives the object."""

    value = arguments = state = property(_refuse)
    __setstate__ = __setitem__ = append = extend = add = _ignore  # type: ignore[assignment]


def resolve(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, Foreign):
        raise Refused(value.name)
    return value.value if isinstance(value, Stored) else value


class Function:
    """This wraps a callable so that a pickle cannot alter it."""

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
    shape, kind, by_column, data = stored.state[-4:]
    dtype = resolve(kind)
    if not dtype.hasobject:
        return _from_buffer(data, dtype, shape, "F" if by_column else "C")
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
    if value.dtype.kind not in "Mm":
        return value.item()
    micros = value.astype(f"{value.dtype.kind}8[us]")
    is_finer = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
    has_wrapped = not is_finer and micros.astype(value.dtype).tobytes() != value.tobytes()
    # A time that Python cannot hold would come out as a bare number. Left as it is, it rejects its row.
    return value if has_wrapped or isinstance(micros.item(), int) else micros.item()


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    """Encode text as Latin-1, which is how protocols up to 2 spell bytes. Any other codec would import a module."""
    if encoding not in ("latin1", "latin-1"):
        raise Refused("_codecs.encode")
    return text.encode("latin1")


def _byte_string(data: Any = b"", *encoding: str) -> bytes:
    return _latin1(data, *encoding) if encoding else bytes(memoryview(_bytes(data)))


def _date_maker(kind: type) -> Function:
    return Function(lambda *parts: kind(*(_bytes(resolve(part)) for part in parts)))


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
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg", "unicode": "str", "long": "int"}


class SafeUnpickler(pickle.Unpickler):
    """A global that is not allowed is `Refused` at once or, given a dict to note it in, only where it is used."""

    def __init__(self, stream: Any, allowed: dict[str, Any], foreign: dict[str, type[Foreign]] | None = None) -> None:
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self.allowed, self.foreign = allowed, foreign

    def find_class(self, module: str, name: str) -> Any:
        known = f"{_PYTHON_2.get(module, module)}.{_PYTHON_2.get(name, name)}"
        if known in self.allowed and "." not in name:
            return self.allowed[known]
        check_module(module)
        full_name = f"{module}.{name}"
        if self.foreign is None:
            raise Refused(full_name)
        if full_name not in self.foreign:
            self.foreign[full_name] = type("Foreign", (Foreign,), {"name": full_name})
        return self.foreign[full_name]
