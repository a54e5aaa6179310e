"""The two decorators that compile this package's functions."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Numba notices only changes to a function's own file, not to the helpers compiled into it. Cache files
# are named after the function, so a digest of the whole package in that name keeps them from going stale.
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: F) -> F:
    """Compile a function that Python calls."""
    checked = "_checked" if numba.config.BOUNDSCHECK else ""
    function.__qualname__ += f"_{_DIGEST:08x}{checked}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no writable folder for the cache: compile in every process instead
        return cast(F, numba.njit(**options)(function))


def helper(function: F) -> F:
    """Compile a function that only kernels call. Calling it from Python would crash."""
    return cast(F, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))
