"""NumPy's functions as the programs of TensorFlow 1.15 knew them, where today's differ."""

import ctypes
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

import numpy as np

__all__ = ["math", "warnings"]  # NumPy had these as attributes.

NINF, NZERO, PZERO = -np.inf, -0.0, 0.0


def restore_tostring() -> None:
    """Python lets nobody assign to a built-in class, so this writes into its dictionary."""
    for kind in (np.ndarray, np.generic):
        if not hasattr(kind, "tostring"):
            gc.get_referents(vars(kind))[0]["tostring"] = kind.tobytes
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _is_ragged(error: ValueError) -> bool:
    return "inhomogeneous shape" in str(error)


def _taking_ragged(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Rows of unequal length made an array of objects, and `copy=False` meant "if you can"."""

    @functools.wraps(convert)
    def converted(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("copy") is False and np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            kwargs["copy"] = None
        try:
            return convert(*args, **kwargs)
        except ValueError as error:
            if not _is_ragged(error) or len(args) > 1 or kwargs.get("dtype") is not None:
                raise
        return convert(*args, **{**kwargs, "dtype": object})

    return converted


array = _taking_ragged(np.array)
asarray = _taking_ragged(np.asarray)
asanyarray = _taking_ragged(np.asanyarray)


def _taking_iterators(join: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(join)
    def joined(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Iterator | ValuesView):
            args = (list(args[0]), *args[1:])
        return join(*args, **kwargs)

    return joined


stack = _taking_iterators(np.stack)
hstack = _taking_iterators(np.hstack)
vstack = _taking_iterators(np.vstack)
dstack = _taking_iterators(np.dstack)
column_stack = _taking_iterators(np.column_stack)


def save(file: Any, arr: Any, *args: Any, **kwargs: Any) -> None:
    np.save(file, asanyarray(arr), *args, **kwargs)


def _saving_ragged(write: Callable[..., None]) -> Callable[..., None]:
    def converted(value: Any) -> Any:
        return asanyarray(value) if isinstance(value, list | tuple) else value

    @functools.wraps(write)
    def written(file: Any, *args: Any, **kwds: Any) -> None:
        write(file, *map(converted, args), **{key: converted(v) for key, v in kwds.items()})

    return written


savez = _saving_ragged(np.savez)
savez_compressed = _saving_ragged(np.savez_compressed)


def permutation(x: Any) -> Any:
    return np.random.permutation(asarray(x) if isinstance(x, list | tuple) else x)


def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    if sep:
        return np.fromstring(string, dtype, count, sep=sep)
    return np.frombuffer(
        string.encode() if isinstance(string, str) else string, dtype, count
    ).copy()


def asscalar(a: Any) -> Any:
    return a.item()


def asfarray(a: Any, dtype: Any = np.float64) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return np.isin(ar1, ar2, assume_unique, invert).ravel()
