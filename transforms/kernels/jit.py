"""The decorators here declare kernels. A kernel's annotations are its Numba signature.

A kernel allocates nothing and releases the GIL; its caller passes in the arrays that it fills. All integers are
int64, since Numba turns a mix of signed and unsigned ones into floats. With NUMBA_BOUNDSCHECK=1 every access is
checked, those of `intrinsics` included.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_type_hints

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numpy.typing import NDArray

from recordmill.transforms.kernels.caching import dependencies_digest

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _array(dtype: Any, *, out: bool = False, layout: str = "C") -> Any:
    return numba.types.Array(dtype, 1, layout, readonly=not out)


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
        # Numba names the cache's files after the function.
        function.__qualname__ = f"{function.__name__}_{dependencies_digest(function)}"
        return _from_cache(function, signature) or numba.njit(signature, cache=True, **_OPTIONS)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled()(*args)

    return call


def _from_cache(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Return a kernel that is in the cache, or None.

    Numba's own loading first imports all of its compiler, which would be a tenth of a small build's time.
    """
    dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    with global_compiler_lock:
        rtsys.initialize(dispatcher.targetctx)
        cached = dispatcher._cache._load_overload(signature, dispatcher.targetctx)
        if cached is None:
            return None
        dispatcher.add_overload(cached)
    dispatcher.disable_compile()
    return dispatcher


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Declare a helper that is compiled into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def outline(function: Callable[P, R]) -> Callable[P, R]:
    """Declare a helper for a rare case, which the compiler may keep out of its caller's loop."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
