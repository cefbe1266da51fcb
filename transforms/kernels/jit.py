"""Decorators that declare Numba kernels, and the array types for their annotations, which give their signatures.

A kernel allocates nothing and releases the GIL; its caller passes in the arrays that it fills. All integers are
int64, since Numba turns a mix of signed and unsigned ones into floats. With NUMBA_BOUNDSCHECK=1 every access is
checked, those of `intrinsics` included.

Example:
    @kernel
    def _double(values: Ints, out: OutInts) -> None:
        for index in range(len(values)):
            out[index] = 2 * values[index]
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_type_hints

import numba
import numpy as np
from numpy.typing import NDArray

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
"""`_nrt` turns reference counting off, without which a loop that passes arrays to a helper is up to 7 times slower.

It is not a public option, so pyproject.toml caps Numba at the newest release that was tested.
"""


def _array(dtype: Any, *, out: bool = False, layout: str = "C") -> Any:
    return numba.types.Array(dtype, 1, layout, readonly=not out)


# All are one-dimensional, and contiguous except for `Strided`. Only the `Out` types can be written to.
Bytes = Annotated[NDArray[np.uint8], _array(numba.uint8)]
Flags = Annotated[NDArray[np.bool_], _array(numba.boolean)]
Ints = Annotated[NDArray[np.int64], _array(numba.int64)]
Floats = Annotated[NDArray[np.float32], _array(numba.float32)]
Doubles = Annotated[NDArray[np.float64], _array(numba.float64)]
Strided = Annotated[NDArray[np.int64], _array(numba.int64, layout="A")]
OutBytes = Annotated[NDArray[np.uint8], _array(numba.uint8, out=True)]
OutFlags = Annotated[NDArray[np.bool_], _array(numba.boolean, out=True)]
OutInts = Annotated[NDArray[np.int64], _array(numba.int64, out=True)]
OutDoubles = Annotated[NDArray[np.float64], _array(numba.float64, out=True)]

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function`, or load it from Numba's cache, when it is first called. Arguments are positional."""

    @functools.cache
    def compiled() -> Any:
        hints = get_type_hints(function, include_extras=True)
        hints.pop("return", None)
        signature = tuple(_SCALARS.get(hint) or get_args(hint)[1] for hint in hints.values())
        # Numba notices edits only in a kernel's own file. It names cache files after the function, so the name
        # covers the other dependencies.
        function.__qualname__ = f"{function.__name__}_{_dependencies_digest(function)}"
        return _load_from_cache(function, signature) or numba.njit(signature, cache=True, **_OPTIONS)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled()(*args)

    return call


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Declare a helper that is compiled into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def outline(function: Callable[P, R]) -> Callable[P, R]:
    """Declare a helper that the compiler need not inline, to keep a rare case out of its caller's loop."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def _load_from_cache(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Return a cached kernel without importing Numba's compiler, or None if that is not possible.

    Numba's own loading first imports the whole compiler, which would be a tenth of a small build's time. The shortcut
    uses Numba's internals, so after any error the caller loads or compiles the kernel in the ordinary way.
    """
    try:
        from numba.core.compiler_lock import global_compiler_lock
        from numba.core.runtime import rtsys

        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
        with global_compiler_lock:
            rtsys.initialize(dispatcher.targetctx)
            cached = dispatcher._cache._load_overload(signature, dispatcher.targetctx)
            if cached is None:
                return None
            dispatcher.add_overload(cached)
        dispatcher.disable_compile()
    except Exception:
        return None
    return dispatcher


def _dependencies_digest(function: Any) -> str:
    """Return a hash of what Numba compiles into a kernel: its helpers' files, its constants and the bounds checks."""
    digest = hashlib.sha256(f"{numba.config.BOUNDSCHECK}".encode())
    digest.update(_file_digest(__file__))
    waiting, seen = [function], {function}
    while waiting:
        current = waiting.pop()
        digest.update(_file_digest(current.__code__.co_filename))
        for value in _globals_used(current):
            helper = getattr(value, "__wrapped__", value)
            if isinstance(helper, FunctionType):
                if helper not in seen:
                    seen.add(helper)
                    waiting.append(helper)
            elif isinstance(value, np.ndarray):
                digest.update(value.tobytes())
            elif isinstance(value, int | float | str | bytes | tuple):
                digest.update(repr(value).encode())
    return digest.hexdigest()[:12]


@functools.cache
def _file_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _globals_used(function: Any) -> Iterator[Any]:
    """Yield the global values that a function names, also those that it reaches as `module.name`."""
    names = list(_names_in(function.__code__))
    package = function.__module__.partition(".")[0]
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == package:
            yield from (vars(value).get(attribute) for attribute in names)
        else:
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
